// The machinery: throughput, policies, workers, the archive's state and recent operations.

const SPANS = [[30, "30 s"], [60, "1 min"], [120, "2 min"], [300, "5 min"], [900, "15 min"]];
const ARCHIVE_IS_OFF = "The archive is off, so no rollouts are kept. --archive-bytes turns it on.";

// The API keeps no history, so the chart is drawn from this page's own polls.
let points = [];
let before = null;

function workerRow(worker) {
  const share = worker.kv_blocks_total ? worker.kv_blocks_used / worker.kv_blocks_total : 0;
  const bar = meter(share);
  bar.classList.toggle("full", share > 0.9);
  return tableRow(
    `Engine process ${worker.pid}`,
    cell("", worker.id),
    cell("", badge(worker.state)),
    cell("", worker.version ?? "–"),
    cell("", (worker.dtype ?? "–") + (worker.tensor_parallel_size > 1 ? `, ${worker.tensor_parallel_size} ranks` : "")),
    ...[worker.running, worker.waiting, worker.preemptions].map((number) => cell("number", count(number))),
    cell("kv", bar, `${count(worker.kv_blocks_used)} of ${count(worker.kv_blocks_total)}`),
    ...[worker.stall_ms, worker.kv_wait_ms].map((ms) => cell("number", ms === null ? "–" : duration(ms))),
  );
}

function policyRow(policy) {
  return tableRow(
    `Policy ${policy.name}`,
    cell("details", policy.name),
    cell("", badge(policy.state)),
    cell("details", policy.version),
    cell("number", policy.run),
    cell("details", policy.pins),
  );
}

function operationRow(operation, now) {
  return tableRow(
    `Task ${operation.id}`,
    cell("", operation.name.replace("regatta.", "")),
    cell("", badge(operation.outcome)),
    cell("number", ago(now - (operation.accepted_at ?? now))),
    cell("number", operation.duration_ms === null ? "–" : duration(operation.duration_ms)),
    cell("details", operation.details, operation.error ? element("span", "error", operation.error) : ""),
  );
}

function record(fleet, version) {
  const poll = { at: performance.now() / 1000, tokens: fleet.generated_tokens, version };
  if (before) {
    // The count starts again from zero when Redis has lost its data.
    const rate = Math.max(0, poll.tokens - before.tokens) / (poll.at - before.at);
    points.push({ from: before.at, at: poll.at, rate, committed: poll.version !== before.version });
  }
  byId("rate").textContent = before ? count(points.at(-1).rate) : "–";
  before = poll;
  points = points.filter((point) => poll.at - point.from <= SPANS.at(-1)[0]);
}

function drawChart(now) {
  const [span, spanName] = SPANS.find(([seconds]) => now - (points[0]?.from ?? now) <= seconds);
  const top = roundUp(Math.max(10, ...points.map((point) => point.rate)));
  const x = (time) => (1000 * (1 - (now - time) / span)).toFixed(1);
  const y = (rate) => (100 * (1 - rate / top)).toFixed(1);
  const runs = []; // The line has a gap wherever the fleet was unreachable.
  for (const point of points) {
    if (runs.at(-1)?.at(-1).at === point.from) runs.at(-1).push(point);
    else runs.push([{ ...point, at: point.from }, point]);
  }
  const trace = (run) => `M${run.map((point) => `${x(point.at)} ${y(point.rate)}`).join("L")}`;
  byId("line").setAttribute("d", runs.map(trace).join(""));
  byId("area").setAttribute("d", runs.map((run) => `${trace(run)}V100H${x(run[0].at)}Z`).join(""));
  byId("commits").setAttribute("d", points.map((point) => (point.committed ? `M${x(point.at)} 0V100` : "")).join(""));
  byId("scale-top").textContent = count(top);
  byId("scale-middle").textContent = count(top / 2);
  byId("span-start").textContent = `${spanName} ago`;
}

function missedBy(archive) {
  const missed = Object.entries(archive.missed).filter(([, number]) => number);
  const total = missed.reduce((sum, [, number]) => sum + number, 0);
  return { total, causes: missed.map(([cause, number]) => `${count(number)} ${cause.replaceAll("_", " ")}`).join(", ") };
}

function showArchive(archive) {
  const { total, causes } = missedBy(archive);
  const row = element(
    "tr", "",
    cell("", badge(archive.error ? "failed" : "keeping")),
    cell("kv", meter(archive.bytes / archive.max_bytes), `${byteSize(archive.bytes)} of ${byteSize(archive.max_bytes)}`),
    ...[archive.rollouts, archive.backlog, total].map((number) => cell("number", count(number))),
    cell("details", causes && `Missed: ${causes}`, archive.error ? element("span", "error", archive.error) : ""),
  );
  fill("archive", archive.max_bytes ? [row] : [], ARCHIVE_IS_OFF);
}

function showFleet(fleet) {
  setText("model", fleet.model);
  const { policy, version } = followPolicy(fleet);
  setText("version", version);
  setText("version-title", policy === fleet.model ? "Version" : `Version of ${policy}`);
  setText("running", count(fleet.workers.reduce((sum, worker) => sum + worker.running, 0)));
  setText("queued", count(fleet.queued));
  setText("activity", fleet.activity.join("\n"));
  byId("activity").hidden = !fleet.activity.length;
  record(fleet, version);
  drawChart(before.at);
  fill("policies", fleet.policy_lines.map(policyRow), "");
  byId("policy-card").hidden = !fleet.policy_lines.length;
  fill("workers", fleet.workers.map(workerRow), "No worker is alive.");
  fill("operations", fleet.operations.map((operation) => operationRow(operation, fleet.now)), "None yet.");
  showArchive(fleet.archive);
}

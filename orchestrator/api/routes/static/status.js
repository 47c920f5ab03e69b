const INTERVAL_MS = 1000;
const SPANS = [[30, "30 s"], [60, "1 min"], [120, "2 min"], [300, "5 min"], [900, "15 min"]];
const TONES = { serving: "good", done: "good", unhealthy: "bad", unreachable: "bad", failed: "bad" };

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms >= 1 ? Math.round(ms) : ms} ms`);

// The API keeps no history, so the chart is drawn from this page's own polls.
let points = [];
let before = null;

function ago(seconds) {
  const [size, unit] = seconds >= 3600 ? [3600, "h"] : seconds >= 60 ? [60, "min"] : [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit} ago`;
}

// Strings among the children become text nodes, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const cell = (className, ...children) => element("td", className, ...children);
const badge = (state) => element("span", `badge ${TONES[state] ?? ""}`, state);

// Only what has changed is replaced, so that an error message can be selected and copied.
function fill(id, rows, whenEmpty) {
  const body = byId(id);
  if (!rows.length) rows = [element("tr", "", Object.assign(cell("empty", whenEmpty), { colSpan: 10 }))];
  if (body.rows.length !== rows.length) return body.replaceChildren(...rows);
  rows.forEach((row, index) => {
    const shown = body.rows[index];
    if (shown.title !== row.title) return shown.replaceWith(row);
    [...row.cells].forEach((fresh, column) => {
      if (!shown.cells[column].isEqualNode(fresh)) shown.cells[column].replaceWith(fresh);
    });
  });
}

function workerRow(worker) {
  const share = worker.kv_blocks_total ? worker.kv_blocks_used / worker.kv_blocks_total : 0;
  const bar = element("span", "");
  bar.style.width = `${100 * share}%`;
  const row = element(
    "tr", "",
    cell("", worker.id),
    cell("", badge(worker.state)),
    ...[worker.version, worker.dtype].map((name) => cell("", name ?? "–")),
    ...[worker.running, worker.waiting, worker.preemptions].map((number) => cell("number", count(number))),
    cell("kv", element("span", share > 0.9 ? "meter full" : "meter", bar),
      `${count(worker.kv_blocks_used)} of ${count(worker.kv_blocks_total)}`),
    ...[worker.stall_ms, worker.kv_wait_ms].map((ms) => cell("number", ms === null ? "–" : duration(ms))),
  );
  return Object.assign(row, { title: `Engine process ${worker.pid}` });
}

function policyRow(policy) {
  const row = element(
    "tr", "",
    cell("details", policy.name),
    cell("", badge(policy.state)),
    cell("details", policy.version),
    cell("number", policy.run),
    cell("details", policy.pins),
  );
  return Object.assign(row, { title: `Policy ${policy.name}` });
}

function operationRow(operation, now) {
  const row = element(
    "tr", "",
    cell("", operation.name.replace("regatta.", "")),
    cell("", badge(operation.outcome)),
    cell("number", ago(now - (operation.accepted_at ?? now))),
    cell("number", operation.duration_ms === null ? "–" : duration(operation.duration_ms)),
    cell("details", operation.details, operation.error ? element("span", "error", operation.error) : ""),
  );
  return Object.assign(row, { title: `Task ${operation.id}` });
}

function record(fleet) {
  const poll = { at: performance.now() / 1000, tokens: fleet.generated_tokens, version: fleet.version };
  if (before) {
    // The count starts again from zero when Redis has lost its data.
    const rate = Math.max(0, poll.tokens - before.tokens) / (poll.at - before.at);
    points.push({ from: before.at, at: poll.at, rate, committed: poll.version !== before.version });
  }
  byId("rate").textContent = before ? count(points.at(-1).rate) : "–";
  before = poll;
  points = points.filter((point) => poll.at - point.from <= SPANS.at(-1)[0]);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value) * unit;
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

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function announce(state, problem, detail) {
  setText("state", detail ? `${state} (${detail})` : state);
  setText("problem", problem ?? "");
  byId("state").className = badge(state).className;
  byId("problem").hidden = !problem;
  byId("fleet").classList.toggle("stale", state === "unreachable");
  document.title = `Regatta: ${state}`;
}

function show(fleet) {
  announce(fleet.state, fleet.problem, fleet.state === "paused" && fleet.pause_mode);
  setText("model", fleet.model);
  setText("version", fleet.version);
  setText("running", count(fleet.workers.reduce((sum, worker) => sum + worker.running, 0)));
  setText("queued", count(fleet.queued));
  setText("activity", fleet.activity.join("\n"));
  byId("activity").hidden = !fleet.activity.length;
  record(fleet);
  drawChart(before.at);
  fill("policies", fleet.policy_lines.map(policyRow), "");
  byId("policy-card").hidden = !fleet.policy_lines.length;
  fill("workers", fleet.workers.map(workerRow), "No worker is alive.");
  fill("operations", fleet.operations.map((operation) => operationRow(operation, fleet.now)), "None yet.");
  byId("fleet").hidden = false;
}

function askForKey(refused) {
  sessionStorage.removeItem("key");
  announce("locked", refused ? "The fleet refused that key." : null);
  byId("fleet").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  let problem = "the API does not answer";
  const response = await fetch("v1/overview", {
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(10 * INTERVAL_MS),
  }).catch(() => null);
  if (response?.status === 401) return askForKey(key !== null);
  setTimeout(refresh, INTERVAL_MS);
  const body = await response?.json().catch(() => null);
  if (response?.ok && body) return show(body);
  if (response) problem = body?.error?.message ?? body?.error_message ?? `the API answered ${response.status}`;
  before = null;
  announce("unreachable", `The fleet is unreachable: ${problem}`);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  refresh();
});
refresh();

// Two rollouts of one prompt side by side, usually from two versions.

const MOST_COMPARABLE = 200;

// Returns the summaries of the rollouts that have this one's prompt, oldest first. Of many, it takes both ends.
async function withSamePrompt(id, signal) {
  const page = (order) => get("v1/rollouts", { same_prompt_as: id, view: "summary", order, limit: MOST_COMPARABLE }, signal);
  const oldest = await page("oldest");
  const newest = oldest.next ? (await page("newest")).rollouts.toReversed() : [];
  return [...oldest.rollouts, ...newest].filter((one) => one.samples.some((sample) => sample.length));
}

// A summary has each sample's labels and runs, and a whole rollout its spans. A later run may use a label again.
function weightsOf({ policy, samples }) {
  const spansOf = (sample) => sample.weight_versions ?? sample.versions.map((version, at) => ({ version, run: sample.runs[at] }));
  const labels = samples.flatMap(spansOf).map(({ version, run }) => (run ? `${version} of run ${run}` : version));
  return `${policy}, ${new Set(labels).size > 1 ? `versions ${labels[0]} → ${labels.at(-1)}` : `version ${labels[0] ?? "none"}`}`;
}

function comparedSide(rollout, comparable, title, choose) {
  const choices = new Map([...comparable, rollout].map((one) => [one.id, one]));
  const option = (one) => new Option(`${weightsOf(one)}, ${new Date(1000 * one.ended_at).toLocaleString()}`, one.id);
  const select = element("select", "", ...[...choices.values()].map(option));
  Object.assign(select, { value: rollout.id, ariaLabel: title, onchange: () => choose(select.value) });
  const means = Object.entries(rollout.scores).map(([name, values]) => scoreChip(name, mean(values)));
  return element("section", "side", element("div", "row", select, ...means), sampleCards(rollout));
}

// Without `beside`, the other side is the oldest rollout from other weights, which shows what training has changed.
async function comparisonView(rollout, beside, signal) {
  const comparable = await withSamePrompt(rollout.id, signal);
  const others = comparable.filter((one) => weightsOf(one) !== weightsOf(rollout));
  const isOldest = others[0]?.ended_at > rollout.ended_at;
  beside ??= others.at(isOldest ? -1 : 0)?.id;
  const other = beside
    ? comparedSide(await readRollout(beside, signal), comparable, "The other rollout", (id) => filterBy({ id: rollout.id, beside: id }))
    : element("p", "facts", "The archive has no rollout of this prompt from another version.");
  const own = comparedSide(rollout, comparable, "This rollout", (id) => filterBy({ id, beside: beside ?? null }));
  return [
    element("div", "row", element("h2", "", "Versions on one prompt"), link("action", { compare: null, beside: null }, "Stop comparing")),
    promptBox(rollout),
    element("div", "sides", own, other),
  ];
}

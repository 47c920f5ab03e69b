// The policy's health: follows each version's figures, and chooses which of them are plotted.

const HEALTH_INTERVAL_MS = 3000;
const MAX_SCORE_PLOTS = 16;
const FIGURES = [
  { title: "Output length", unit: "tokens", of: (row) => row.output_length },
  { title: "Cut off by length", unit: "of samples", of: (row) => row.cut_off_share, format: percent },
  { title: "Negative log-probability", unit: "for each token", of: (row) => row.negative_logprob },
  { title: "Groups all alike", unit: "of groups", of: (row) => row.alike_share, format: percent },
  { title: "Version lag", unit: "commits", of: (row) => row.version_lag },
];

// The page asks only for the rows that have changed since its last call, and keeps them here by id.
const healthRows = new Map();
let healthCursor = 0;
let plotted = { policy: null, all: [], rows: [], plots: [] }; // `rows` are those of `all` that the zoom leaves.
let zoom = null; // The ids of the first and the last row to show.
let pointedId = null;
// The page opens on the policy that was trained last. It stays there, since two experiments would take turns.
let followedPolicy = null;

const policyNames = () => [...new Set([...healthRows.values()].map((row) => row.policy))].sort();

// A trainer may use a new name at every step, so only the latest names are offered.
function latestScoreNames(rows) {
  const names = new Set(rows.toReversed().flatMap((row) => Object.keys(row.scores)));
  return [...names].slice(0, MAX_SCORE_PLOTS).sort();
}

function scoreFigure(name) {
  const score = (row) => (Object.hasOwn(row.scores, name) ? row.scores[name] : null);
  const note = (row) => (score(row)?.tied_share == null ? [] : [`${percent(score(row).tied_share)} of groups are tied`]);
  return { title: name, unit: "on average", of: (row) => score(row)?.mean ?? null, note };
}

// Returns the index of the version whose samples are listed, or -1.
function chosenIndex(rows) {
  const [version, run] = ["version", "run"].map((name) => place().get(name));
  return rows.findLastIndex((row) => row.version === version && (run === null || row.run === Number(run)));
}

// Marks one version in every plot: the one under the pointer, or else the one whose samples are listed.
function markVersion() {
  const index = pointedId === null ? chosenIndex(plotted.rows) : plotted.rows.findIndex((row) => row.id === pointedId);
  for (const plot of plotted.plots) plot.mark(index);
}

function pointAt(row) {
  pointedId = row?.id ?? null;
  markVersion();
}

function openVersion(row) {
  filterBy({ policy: row.policy, version: row.version, run: plotted.all.some((other) => other.run) ? row.run : null });
}

function zoomTo(first, last) {
  zoom = first && (first !== plotted.all[0] || last !== plotted.all.at(-1)) ? [first.id, last.id] : null;
  drawPlots();
}

// Shows `size` versions, with the one at `middle` as near to their middle as it can be.
function zoomAround(middle, size) {
  size = clamp(Math.round(size), Math.min(3, plotted.all.length), plotted.all.length);
  const first = clamp(middle - Math.floor(size / 2), 0, plotted.all.length - size);
  zoomTo(plotted.all[first], plotted.all[first + size - 1]);
}

function drawPlots() {
  const names = policyNames();
  const [asked, model] = [place().get("policy"), byId("model").textContent];
  const newest = [...healthRows.values()].reduce((last, row) => (last?.id > row.id ? last : row), null);
  const choices = [asked === "default" ? model : asked, followedPolicy, plotted.policy, newest?.policy];
  const policy = choices.find((name) => names.includes(name));
  byId("health").hidden = !policy;
  if (!policy) return;
  if (policy !== plotted.policy) zoom = null;
  const all = [...healthRows.values()].filter((row) => row.policy === policy).sort((a, b) => a.id - b.id);
  const rows = zoom ? all.filter((row) => row.id >= zoom[0] && row.id <= zoom[1]) : all;
  const figures = [...latestScoreNames(rows).map(scoreFigure), ...FIGURES];
  const titles = (plots) => JSON.stringify(plots.map((plot) => plot.title));
  let { plots } = plotted;
  if (titles(figures) !== titles(plots)) {
    const hadFocus = byId("plots").contains(document.activeElement);
    plots = figures.map((one) => new Plot(one, { point: pointAt, open: openVersion, zoom: zoomTo }));
    byId("plots").replaceChildren(...plots.map((plot) => plot.node));
    if (hadFocus) plots[0].svg.focus();
  }
  plotted = { policy, all, rows, plots };
  for (const plot of plots) plot.draw(rows);
  markVersion();
  setOptions("plotted-policy", names.map((name) => [name, name]), policy);
  byId("plotted-policy").hidden = names.length < 2;
  byId("unzoom").hidden = !zoom;
}

// Returns the status of the policy that the page is about. One that has been dropped gives way to another.
function followPolicy(fleet) {
  const named = (name) => fleet.policies.find((one) => one.policy === name);
  const isGone = !named(followedPolicy) && !policyNames().includes(followedPolicy);
  if (isGone && followedPolicy !== fleet.trained_last) {
    followedPolicy = fleet.trained_last;
    drawPlots();
  }
  return named(followedPolicy) ?? named(fleet.trained_last) ?? fleet.policies[0];
}

// Returns whether any version has changed.
async function followHealth() {
  const known = healthCursor;
  try {
    for (let page = { more: true }; page.more; healthCursor = page.next) {
      page = await get("v1/policy_health", { after: healthCursor });
      for (const row of page.versions) healthRows.set(row.id, row);
    }
    setText("health-problem", "");
  } catch (error) {
    setText("health-problem", `These plots are out of date: ${error.message}`);
  }
  if (healthCursor !== known) drawPlots();
  return healthCursor !== known;
}

byId("plots").onkeydown = (event) => {
  const [step, factor] = [{ ArrowLeft: -1, ArrowRight: 1 }[event.key], { "+": 1 / 4, "=": 1 / 4, "-": 4 }[event.key]];
  if (hasModifier(event) || !(step || factor)) return;
  event.preventDefault();
  const { all, rows } = plotted;
  const chosen = chosenIndex(all);
  const index = chosen < 0 ? all.indexOf(rows.at(-1)) : clamp(chosen + (step ?? 0), 0, all.length - 1);
  pointedId = null;
  if (factor || !rows.includes(all[index])) zoomAround(index, rows.length * (factor ?? 1));
  if (step) openVersion(all[index]);
};
byId("plotted-policy").onchange = ({ target }) => {
  [followedPolicy, zoom] = [target.value, null];
  if (showsSamples()) filterBy({ policy: target.value, version: null, run: null });
  else drawPlots();
};
byId("unzoom").onclick = () => zoomTo(null);

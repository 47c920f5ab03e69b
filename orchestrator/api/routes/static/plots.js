// The policy's health: a plot for each figure, with a point for each version.

const HEALTH_INTERVAL_MS = 3000;
const MAX_DOTS = 40;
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
let plotted = { policy: null, rows: [], plots: [] };
let zoom = null; // The ids of the first and the last row to show.

const policyNames = () => [...new Set([...healthRows.values()].map((row) => row.policy))].sort();
const scoreNames = (rows) => [...new Set([...rows].flatMap((row) => Object.keys(row.scores)))].sort();

function scoreFigure(name) {
  const score = (row) => (Object.hasOwn(row.scores, name) ? row.scores[name] : null);
  const note = (row) => (score(row)?.tied_share == null ? [] : [`${percent(score(row).tied_share)} of groups are tied`]);
  return { title: name, unit: "on average", of: (row) => score(row)?.mean ?? null, note };
}

// A long history has more versions than a plot has pixels. Every one is still drawn, so that a single spike shows.
function draw(plot, rows) {
  const { node, of, format = figure } = plot;
  const values = rows.map(of);
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min(0, ...known), Math.max(0, ...known)];
  const [bottom, top] = [least && -roundUp(-least), most ? roundUp(most) : least ? 0 : 1];
  plot.x = (index) => (rows.length > 1 ? (1000 * index) / (rows.length - 1) : 500).toFixed(1);
  plot.at = (index) => `${plot.x(index)} ${((100 * (top - values[index])) / (top - bottom)).toFixed(1)}`;
  const marks = values.flatMap((value, index) => (value === null ? [] : [plot.at(index)]));
  const runs = rows.flatMap((row, index) => (index && row.run > rows[index - 1].run ? [`M${plot.x(index)} 0V100`] : []));
  node.querySelector(".trend").setAttribute("d", marks.length ? `M${marks.join("L")}` : "");
  node.querySelector(".dots").setAttribute("d", marks.length > MAX_DOTS ? "" : marks.map((mark) => `M${mark}h0`).join(""));
  node.querySelector(".runs").setAttribute("d", runs.join(""));
  const texts = { top: format(top), bottom: format(bottom), first: versionName(rows[0]), last: versionName(rows.at(-1)) };
  for (const [name, text] of Object.entries(texts)) node.querySelector(`.${name}`).textContent = text;
}

// Marks one version in every plot: the one under the pointer, or else the one whose samples are listed.
function mark(index = chosenIndex()) {
  for (const { node, of, x, at, format = figure } of plotted.plots) {
    const row = plotted.rows[index] ?? plotted.rows.findLast((one) => of(one) !== null);
    const value = row ? of(row) : null;
    node.querySelector(".value").textContent = value === null ? "–" : format(value);
    node.querySelector(".cursor").setAttribute("d", index < 0 ? "" : `M${x(index)} 0V100`);
    node.querySelector(".point").setAttribute("d", index < 0 || value === null ? "" : `M${at(index)}h0`);
  }
}

function chosenIndex() {
  const [version, run] = ["version", "run"].map((name) => place().get(name));
  return plotted.rows.findLastIndex((row) => row.version === version && (run === null || row.run === Number(run)));
}

function openVersion(row) {
  const hasRuns = [...healthRows.values()].some((other) => other.policy === row.policy && other.run);
  filterBy({ policy: row.policy, version: row.version, run: hasRuns ? row.run : null });
}

function newPlot(definition) {
  const node = byId("plot").content.firstElementChild.cloneNode(true);
  const [svg, plot] = [node.querySelector("svg"), { ...definition, node }];
  const { title, unit, of, format = figure, note = () => [] } = definition;
  Object.assign(node.querySelector(".name"), { textContent: title, title });
  svg.setAttribute("aria-label", `${title} by version. The arrow keys choose a version.`);
  const within = (index) => Math.max(0, Math.min(plotted.rows.length - 1, index));
  const indexAt = (event) => {
    const box = svg.getBoundingClientRect();
    return within(Math.round(((event.clientX - box.left) / box.width) * (plotted.rows.length - 1)));
  };
  let pressed = null;
  const isDrag = (event) => pressed && Math.abs(event.clientX - pressed.clientX) > 5 && indexAt(event) !== indexAt(pressed);
  svg.onpointerdown = (event) => {
    pressed = event;
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    const index = indexAt(event);
    const row = plotted.rows[index];
    const value = of(row) === null ? "no figure" : `${format(of(row))} ${unit}`;
    mark(index);
    showTip(event, `Version ${versionName(row)}`, value, ...note(row), `${counted(row.samples, "finished sample")}`);
    const range = isDrag(event) ? `M${plot.x(indexAt(pressed))} 0V100H${plot.x(index)}V0Z` : "";
    node.querySelector(".range").setAttribute("d", range);
  };
  svg.onpointerup = (event) => {
    if (isDrag(event)) zoom = [pressed, event].map((end) => plotted.rows[indexAt(end)].id).sort((a, b) => a - b);
    else if (pressed?.button === 0) openVersion(plotted.rows[indexAt(event)]);
    svg.onpointerleave();
    drawPlots();
  };
  svg.onpointerleave = () => {
    pressed = null;
    node.querySelector(".range").setAttribute("d", "");
    hideTip();
    mark();
  };
  svg.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) openVersion(plotted.rows.at(chosenIndex() < 0 ? -1 : within(chosenIndex() + step)));
  };
  return plot;
}

function drawPlots() {
  const names = policyNames();
  const choices = [place().get("policy"), plotted.policy, byId("model").textContent, names[0]];
  const policy = choices.find((name) => names.includes(name));
  byId("health").hidden = !policy;
  if (!policy) return;
  if (policy !== plotted.policy) zoom = null;
  const all = [...healthRows.values()].filter((row) => row.policy === policy).sort((a, b) => a.id - b.id);
  const rows = zoom ? all.filter((row) => row.id >= zoom[0] && row.id <= zoom[1]) : all;
  const definitions = [...scoreNames(all).map(scoreFigure), ...FIGURES];
  const titles = (plots) => JSON.stringify(plots.map((plot) => plot.title));
  const plots = titles(definitions) === titles(plotted.plots) ? plotted.plots : definitions.map(newPlot);
  if (plots !== plotted.plots) byId("plots").replaceChildren(...plots.map((plot) => plot.node));
  plotted = { policy, rows, plots };
  plots.forEach((plot) => draw(plot, rows));
  mark();
  setOptions("plotted-policy", names.map((name) => [name, name]), policy);
  byId("plotted-policy").hidden = names.length < 2;
  byId("unzoom").hidden = !zoom;
}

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
  if (healthCursor === known) return;
  drawPlots();
  showChoices();
}

byId("plotted-policy").onchange = ({ target }) => {
  [plotted.policy, zoom] = [target.value, null];
  if (showsSamples()) filterBy({ policy: target.value, version: null, run: null });
  else drawPlots();
};
byId("unzoom").onclick = () => {
  zoom = null;
  drawPlots();
};

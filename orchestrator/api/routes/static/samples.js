// The sample viewer's filters and its list of rollouts or groups of episodes. The list holds still until Refresh.

const PAGE_ROLLOUTS = 30;
const FILTERS = ["show", "policy", "version", "run", "finish_reason", "tag", "sort", "order"];

let listed = { query: null, rollouts: [], next: null };
let reading = null;

// `sort` orders the list by a score. Without it, the newest come first unless the place says otherwise.
function listQuery() {
  const query = new URLSearchParams([...place()].filter(([name]) => FILTERS.includes(name)));
  if (!query.has("sort") && !query.has("order")) query.set("order", "newest");
  return query;
}

function showChoices() {
  const query = listQuery();
  const [policy, sort] = [query.get("policy") ?? "", query.get("sort")];
  const policies = new Set([...policyNames(), ...listed.rollouts.map((rollout) => rollout.policy), policy]);
  policies.delete("");
  setOptions("policy-filter", [["", "Any"], ...[...policies].map((name) => [name, name])], policy);
  const scores = new Set([...latestScoreNames(plotted.rows), ...listed.rollouts.flatMap((one) => Object.keys(one.scores))]);
  if (sort) scores.add(sort.replace(/^-/, ""));
  const byScore = [...scores].sort().flatMap((name) => [[`sort=${name}`, `Lowest ${name}`], [`sort=-${name}`, `Highest ${name}`]]);
  const orders = [["order=newest", "Newest"], ["order=oldest", "Oldest"], ...byScore];
  setOptions("order", orders, sort ? `sort=${sort}` : `order=${query.get("order")}`);
}

function showFilters() {
  const query = place();
  const removal = (text, changes) => Object.assign(button("chip chosen", text, () => filterBy(changes)), { title: "Remove" });
  const tags = query.getAll("tag");
  byId("show").value = showsEpisodes() ? "episodes" : "";
  byId("version-filter").value = query.get("version") ?? "";
  byId("finish-filter").value = query.get("finish_reason") ?? "";
  byId("chosen").replaceChildren(
    ...query.getAll("run").map((run) => removal(`run ${run}`, { run: null })),
    ...tags.map((tag) => removal(tag, { tag: tags.filter((other) => other !== tag) })),
  );
  showChoices();
}

function listEntry(rollout) {
  const { samples } = rollout;
  const versions = [...new Set(samples.flatMap((sample) => sample.versions))];
  const endings = new Set(rollout.error ? ["failed"] : samples.map((sample) => sample.finish_reason ?? "empty"));
  endings.delete("stop");
  const size = samples.length ? `${samples.length} × ${counted(Math.round(mean(samples.map((sample) => sample.length))), "token")}` : "";
  const drawnBy = versions.length > 1 ? `${versions[0]} → ${versions.at(-1)}` : versions.map((name) => `version ${name}`).join("");
  const scores = Object.entries(rollout.scores).map(([name, values]) => scoreChip(name, mean(values.filter((value) => value !== null))));
  const entry = link(
    "entry", { ...NOTHING_OPEN, id: rollout.id },
    element("div", "row", ...scores, ...[...endings].map(badge)),
    element("div", "preview end", element("bdi", "", rollout.prompt_preview || `${rollout.episodes ? "Group" : "Rollout"} ${rollout.id}`)),
    element("div", "preview facts", rollout.error ?? (rollout.tokens_evicted ? "Its tokens have been evicted." : samples[0]?.preview) ?? ""),
    element("div", "origin facts", element("span", "preview", drawnBy), rollout.episode ? `a turn, ${size}` : size),
  );
  entry.dataset.id = rollout.id;
  return entry;
}

// The first of the list is open until another is chosen.
function openChosen() {
  const id = place().get("id") ?? listed.rollouts[0]?.id;
  const chosen = { id, episode: place().get("turns"), session: place().get("session") };
  if (id && place().has("compare")) chosen.comparison = { beside: place().get("beside") };
  const entries = [...byId("entries").children];
  const current = entries.find((entry) => entry.dataset.id === id);
  // The Tab key stops at one entry and goes on to the samples. The arrow keys reach the other entries.
  for (const entry of entries) [entry.ariaCurrent, entry.tabIndex] = [entry === current, entry === (current ?? entries[0]) ? 0 : -1];
  const wanted = JSON.stringify([chosen, listed.query]);
  if (wanted !== reading) showReader(chosen);
  reading = wanted;
}

const loadList = latestOnly(async (signal, after = null) => {
  const query = listQuery();
  if (!after) listed = { query: String(query), rollouts: [], next: null };
  byId("more").disabled = true;
  byId("entries").ariaBusy = true;
  let [page, note] = [{ rollouts: [], next: after }, ""];
  try {
    const [path, view] = showsEpisodes() ? ["v1/episodes", "groups"] : ["v1/rollouts", "summary"];
    const paging = { view, limit: PAGE_ROLLOUTS, ...(after && { after }) };
    query.delete("show");
    const { rollouts, groups, next } = await get(path, [...query, ...Object.entries(paging)], signal);
    page = { rollouts: rollouts ?? groups, next };
    const isFiltered = [...query.keys()].some((name) => !["sort", "order"].includes(name));
    const [noun, empty] = groups ? ["episode", "No episode has ended yet."] : ["rollout", "The archive is empty."];
    const none = isFiltered ? `No archived ${noun} passes these filters. The oldest are dropped as the archive fills.` : empty;
    if (!after && !page.rollouts.length) note = none;
  } catch (error) {
    note = `The list cannot be shown: ${error.message}`;
  }
  if (signal.aborted) return;
  listed.rollouts.push(...page.rollouts);
  listed.next = page.next;
  if (!after) byId("entries").replaceChildren();
  const entries = page.rollouts.map(listEntry);
  byId("entries").append(...entries);
  if (after) entries[0]?.focus();
  else byId("list").scrollTop = 0;
  byId("entries").ariaBusy = false;
  Object.assign(byId("more"), { hidden: !page.next, disabled: false, textContent: `More ${showsEpisodes() ? "groups" : "rollouts"}` });
  setText("list-note", note);
  showChoices();
  openChosen();
});

function showSamples() {
  showFilters();
  if (String(listQuery()) === listed.query && listed.rollouts.length) openChosen();
  else loadList();
}

// Nobody is reading an empty list, so it need not hold still.
function noteNewRollouts() {
  showChoices();
  if (showsSamples() && !listed.rollouts.length && byId("entries").ariaBusy !== "true") loadList();
}

// Says why rollouts may be missing from the list.
function showGaps(archive) {
  const { total, causes } = missedBy(archive);
  const gaps = [
    archive.error && `New rollouts are not being kept: ${archive.error}.`,
    total && `The archive has missed ${counted(total, "rollout")}: ${causes}.`,
  ];
  setText("gaps", archive.max_bytes ? gaps.filter(Boolean).join(" ") : ARCHIVE_IS_OFF);
}

byId("show").onchange = ({ target }) => filterBy({ show: target.value });
byId("policy-filter").onchange = ({ target }) => filterBy({ policy: target.value, run: null });
byId("version-filter").onchange = ({ target }) => filterBy({ version: target.value });
byId("finish-filter").onchange = ({ target }) => filterBy({ finish_reason: target.value });
byId("tag-filter").onchange = ({ target }) => {
  const tag = target.value;
  target.value = "";
  filterBy({ tag: [...new Set([...place().getAll("tag"), tag])] });
};
byId("order").onchange = ({ target }) => {
  const [name, ...value] = target.value.split("=");
  filterBy({ sort: null, order: null, [name]: value.join("=") });
};
byId("entries").onkeydown = (event) => {
  const entry = { ArrowUp: event.target.previousSibling, ArrowDown: event.target.nextSibling }[event.key];
  if (!entry || hasModifier(event)) return;
  event.preventDefault();
  entry.focus();
  entry.click();
};
byId("more").onclick = () => loadList(listed.next);
byId("refresh").onclick = () => {
  reading = null;
  loadList();
};

// The sample viewer's filters and its list of rollouts. The list holds still while it is read, until Refresh.

const PAGE_ROLLOUTS = 30;
const FILTERS = ["policy", "version", "run", "finish_reason", "tag", "sort", "order"];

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
  const scores = new Set(scoreNames([...healthRows.values(), ...listed.rollouts]));
  if (sort) scores.add(sort.replace(/^-/, ""));
  const byScore = [...scores].flatMap((name) => [[`sort=${name}`, `Lowest ${name}`], [`sort=-${name}`, `Highest ${name}`]]);
  const orders = [["order=newest", "Newest"], ["order=oldest", "Oldest"], ...byScore];
  setOptions("order", orders, sort ? `sort=${sort}` : `order=${query.get("order")}`);
}

function showFilters() {
  const query = place();
  const removal = (text, changes) => Object.assign(button("chip chosen", text, () => filterBy(changes)), { title: "Remove" });
  const tags = query.getAll("tag");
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
  const endings = new Set(rollout.error ? ["failed"] : samples.map((sample) => sample.finish_reason));
  endings.delete("stop");
  const facts = [
    ...(versions.length ? [`version ${versions.join(" → ")}`] : []),
    ...(samples.length ? [`${samples.length} × ${counted(Math.round(mean(samples.map((sample) => sample.length))), "token")}`] : []),
    ...(rollout.episode ? ["a turn"] : []),
  ];
  const scores = Object.entries(rollout.scores).map(([name, values]) => scoreChip(name, mean(values)));
  const entry = link(
    "entry", { id: rollout.id, turns: null },
    element("div", "row", ...scores, ...[...endings].map(badge), element("span", "facts", facts.join(", "))),
    element("div", "preview", rollout.prompt_preview ?? `Rollout ${rollout.id}`),
    element("div", "preview facts", rollout.error ?? samples[0]?.preview ?? ""),
  );
  entry.dataset.id = rollout.id;
  return entry;
}

// The first of the list is open until another is chosen.
function openChosen() {
  const [id, episode] = [place().get("id") ?? listed.rollouts[0]?.id, place().get("turns")];
  for (const entry of byId("entries").children) entry.ariaCurrent = entry.dataset.id === id;
  const wanted = JSON.stringify([id, episode, listed.query]);
  if (wanted !== reading) showReader(id, episode);
  reading = wanted;
}

const loadList = latestOnly(async (signal, after = null) => {
  const query = listQuery();
  if (!after) listed = { query: String(query), rollouts: [], next: null };
  byId("more").hidden = true;
  byId("entries").ariaBusy = true;
  let [page, note] = [{ rollouts: [], next: after }, ""];
  try {
    const paging = { view: "summary", limit: PAGE_ROLLOUTS, ...(after && { after }) };
    page = await get("v1/rollouts", [...query, ...Object.entries(paging)], signal);
    if (!after && !page.rollouts.length) note = "The archive has no such rollout. It drops the oldest as it fills.";
  } catch (error) {
    note = `The list cannot be shown: ${error.message}`;
  }
  if (signal.aborted) return;
  listed.rollouts.push(...page.rollouts);
  listed.next = page.next;
  if (!after) byId("entries").replaceChildren();
  byId("entries").append(...page.rollouts.map(listEntry));
  byId("entries").ariaBusy = false;
  byId("more").hidden = !page.next;
  setText("list-note", note);
  showChoices();
  openChosen();
});

function showSamples() {
  showFilters();
  if (String(listQuery()) === listed.query) openChosen();
  else loadList();
}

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
byId("more").onclick = () => loadList(listed.next);
byId("refresh").onclick = () => {
  reading = null;
  loadList();
};

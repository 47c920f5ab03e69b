// One rollout with its samples side by side, or an episode or a session turn by turn.

const TURNS_AT_ONCE = 10;
const TOKENS_EVICTED = "The archive has evicted these tokens, to stay within --archive-bytes.";

const readRollout = (id, signal) => get(`v1/rollouts/${encodeURIComponent(id)}`, { view: "text" }, signal);
const scoreChip = (name, value) =>
  Object.assign(element("span", "chip score", element("span", "preview", name), ` ${figure(value)}`), { title: `${name}: ${value}` });

function tagChips(tags) {
  return Object.entries(tags).map(([name, text]) => {
    const tag = `${name}:${text}`;
    const chip = button("chip", tag, () => filterBy({ tag: [...new Set([...place().getAll("tag"), tag])] }));
    return Object.assign(chip, { title: `List the rollouts with ${tag}` });
  });
}

function sampleCard(rollout, index) {
  const sample = rollout.samples[index];
  const { box, jumps } = rollout.tokens_evicted ? { box: element("p", "facts", TOKENS_EVICTED), jumps: [] } : sampleText(sample);
  const facts = [counted(sample.length ?? sample.token_ids.length, "token")];
  if (sample.token_ids.length) facts.push(`mean logprob ${figure(mean(sample.logprobs))}`);
  if (sample.stop_reason !== null) facts.push(`ended by ${JSON.stringify(sample.stop_reason)}`);
  const scores = Object.entries(rollout.scores).map(([name, values]) => scoreChip(name, values[index]));
  return element(
    "article", "sample",
    element("div", "row", element("h3", "", `Sample ${index}`), badge(sample.finish_reason), ...scores),
    box,
    element("div", "row", element("span", "facts", facts.join(", ")), element("span", "row", ...jumps)),
  );
}

// A group follows the list's order, so that its worst comes first when the worst groups do. The unscored come last.
function inListOrder(members, scoreOf) {
  const sort = place().get("sort") ?? "";
  const [name, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const rank = (member) => (typeof scoreOf(member, name) === "number" ? sign * scoreOf(member, name) : Infinity);
  return [...members].sort((a, b) => (rank(a) > rank(b)) - (rank(a) < rank(b)));
}

function sampleCards(rollout) {
  const indexes = inListOrder(rollout.samples.keys(), (index, name) => rollout.scores[name]?.[index]);
  if (rollout.error) return element("p", "alert", `This rollout failed: ${rollout.error}`);
  const isLong = rollout.samples.some((sample) => sample.token_ids.length > BLOCK_TOKENS);
  return element("div", isLong ? "group long" : "group", ...indexes.map((index) => sampleCard(rollout, index)));
}

// `seen` is the number of tokens at the prompt's start that the turn before has already shown.
function promptBox(rollout, seen = 0) {
  const ids = rollout.prompt_token_ids;
  const size = counted(rollout.prompt_length ?? ids.length - seen, seen ? "new token" : "token");
  const text = rollout.tokens_evicted
    ? element("p", "facts", TOKENS_EVICTED)
    : element("div", "text", element("div", "", piecesOf(ids, rollout.prompt_pieces).slice(seen).join("")));
  text.tabIndex = 0;
  return element("div", "prompt", element("h3", "", "Prompt ", element("small", "", size)), text);
}

function groupView(rollout) {
  const settings = Object.entries(rollout.settings).map(([name, value]) => `${name}: ${name === "seed" ? value : JSON.stringify(value)}`);
  const when = new Date(1000 * rollout.ended_at).toLocaleString();
  return [
    element(
      "div", "row",
      element("h2", "", "Rollout ", element("small", "", `${rollout.id}, ${rollout.policy}, ${when}`)),
      ...tagChips(rollout.tags),
      rollout.episode ? link("action", { turns: rollout.episode }, "Read the episode") : "",
      rollout.session_id ? link("action", { session: rollout.session_id }, "Read the session") : "",
      link("action", { compare: "versions", id: rollout.id }, "Compare versions"),
    ),
    promptBox(rollout),
    sampleCards(rollout),
    settings.length ? element("details", "", element("summary", "", "Settings"), element("div", "text", settings.join("\n"))) : "",
  ];
}

// Returns how many tokens at the start of a turn's prompt repeat an earlier turn's prompt and reply.
function repeated(turn, earlier) {
  const lengths = (earlier?.samples ?? []).map((sample) => {
    const ids = earlier.prompt_token_ids.concat(sample.token_ids);
    const differs = ids.findIndex((id, index) => id !== turn.prompt_token_ids[index]);
    return differs < 0 ? ids.length : differs;
  });
  return Math.max(0, ...lengths);
}

// `filter` names an episode or a session.
async function turnsView(noun, filter, signal) {
  const [name] = Object.values(filter);
  const turns = element("div", "turns");
  const more = button("quiet", "More turns", () => addTurns().catch((error) => showReaderProblem(error, signal)));
  let [after, earlier] = [null, null];
  async function addTurns() {
    more.disabled = true;
    const shown = turns.children.length;
    const query = { ...filter, view: "summary", limit: TURNS_AT_ONCE, ...(after && { after }) };
    const page = await get("v1/rollouts", query, signal);
    for (const turn of await Promise.all(page.rollouts.map(({ id }) => readRollout(id, signal)))) {
      const title = element("h2", "", link("", { ...NOTHING_OPEN, show: null, id: turn.id }, `Turn ${turns.children.length + 1}`));
      turns.append(element("section", "turn", title, promptBox(turn, repeated(turn, earlier)), sampleCards(turn)));
      earlier = turn;
    }
    if (after) turns.children[shown]?.querySelector("a").focus();
    [after, more.hidden, more.disabled] = [page.next, !page.next, false];
  }
  await addTurns();
  if (!earlier) throw new Error(`the archive has no turn of ${noun.toLowerCase()} ${name}`);
  const [ended] = filter.episode ? await readEpisodes(filter, signal) : [];
  const toGroup = ended && { ...NOTHING_OPEN, show: "episodes", id: ended.group ?? ended.id };
  return [
    element(
      "div", "row",
      element("h2", "", `${noun} `, element("small", "", name)),
      ...tagChips(earlier.tags),
      ended ? link("action", toGroup, ended.group ? "Compare its group" : "Read its messages") : "",
    ),
    turns,
    more,
  ];
}

async function chosenView({ id, episode, session, comparison }, signal) {
  if (episode) return turnsView("Episode", { episode }, signal);
  if (session) return turnsView("Session", { session_id: session }, signal);
  if (!id) return [];
  if (showsEpisodes()) return episodesView(id, signal);
  const rollout = await readRollout(id, signal);
  return comparison ? comparisonView(rollout, comparison.beside, signal) : groupView(rollout);
}

function showReaderProblem(error, signal) {
  if (!signal.aborted) byId("reading").replaceChildren(element("p", "alert", `It cannot be shown: ${error.message}`));
}

const showReader = latestOnly(async (signal, chosen) => {
  byId("reader").hidden = !Object.values(chosen).some(Boolean);
  if (!byId("reading").hasChildNodes()) byId("reading").append(element("p", "facts", "Loading…"));
  byId("reading").ariaBusy = true;
  hideTip();
  blockObserver.disconnect();
  try {
    const parts = await chosenView(chosen, signal);
    if (!signal.aborted) byId("reading").replaceChildren(...parts);
  } catch (error) {
    showReaderProblem(error, signal);
  }
  if (!signal.aborted) byId("reading").ariaBusy = false;
});

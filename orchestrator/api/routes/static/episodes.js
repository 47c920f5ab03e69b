// A group's episodes side by side, each with its messages as text.

// A part that is not text, and a message of an unknown shape, are shown as their JSON.
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function messageBox(message) {
  const content = [message.content ?? []].flat().map((part) => asText(part?.text ?? part)).join("");
  const calls = (message.tool_calls ?? []).map((call) => call.function ?? call);
  const reasoning = message.reasoning ?? message.reasoning_content;
  return element(
    "div", message.role === "assistant" ? "message drawn" : "message",
    element("div", "facts", asText(message.role)),
    reasoning ? element("div", "reasoning", asText(reasoning)) : "",
    content,
    ...calls.map((call) => element("div", "", `${call.name}(${asText(call.arguments ?? "")})`)),
  );
}

function episodeCard(episode) {
  const facts = [counted(episode.turn_count, "turn"), `${counted(episode.length, "token")} drawn`];
  if (episode.expired) facts.push("expired");
  const scores = Object.entries(episode.scores).map(([name, [value]]) => scoreChip(name, value));
  const chat = episode.tokens_evicted
    ? element("p", "facts", TOKENS_EVICTED)
    : Object.assign(element("div", "text", ...episode.messages.map(messageBox)), { tabIndex: 0 });
  const title = element("h3", "", episode.group ? `Episode ${episode.index}` : "Messages");
  return element(
    "article", "sample chat",
    element("div", "row", title, episode.finish_reason ? badge(episode.finish_reason) : "", ...scores),
    chat,
    element("div", "row", element("span", "facts", facts.join(", ")), link("action", { turns: episode.id }, "Read its tokens")),
  );
}

async function readEpisodes(filter, signal) {
  const episodes = [];
  let after = "";
  do {
    const page = await get("v1/episodes", { ...filter, view: "messages", after }, signal);
    episodes.push(...page.episodes);
    after = page.next;
  } while (after);
  return episodes;
}

async function episodesView(group, signal) {
  const episodes = await readEpisodes({ group }, signal);
  if (!episodes.length) throw new Error(`the archive has no episode of group ${group}`);
  episodes.sort((a, b) => a.index - b.index);
  const [first] = episodes;
  const about = element("small", "", `${group}, ${first.policy}, ${new Date(1000 * first.ended_at).toLocaleString()}`);
  const cards = inListOrder(episodes, (episode, name) => episode.scores[name]?.[0]).map(episodeCard);
  return [
    element("div", "row", element("h2", "", first.group ? "Group " : "Episode ", about), ...tagChips(first.tags)),
    element("div", "group long", ...cards),
  ];
}

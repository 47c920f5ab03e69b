// A run of tokens as text, with each token shaded by its log-probability and each change of weights marked.

const BLOCK_TOKENS = 400;
const DARKEST_LOGPROB = Math.log(1e-4);

// A group can have half a million tokens. So a block starts as plain text, which the browser can search, and gets an
// element for each token only when it scrolls into view.
const blockObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) target.shade();
});

// Without a tokenizer there are no pieces of text, so the ids stand in.
const piecesOf = (ids, pieces) => pieces ?? ids.map((id) => `${id} `);
const spanName = (span) => versionName(span) + (span.stale_kv ? ", over kept KV" : "");

function shaded(text, logprob) {
  const node = element("span", /^\s*\n\s*$/.test(text) ? "token newline" : "token", text);
  node.style.setProperty("--shade", Math.sqrt(clamp(logprob / DARKEST_LOGPROB, 0, 1)).toFixed(2));
  return node;
}

// Cuts the indexes from `start` to `stop` into ranges. `endsAt` is given each range that could be the next.
function* ranges(start, stop, endsAt) {
  for (let end = start + 1; end <= stop; end++) {
    if (end < stop && !endsAt(start, end)) continue;
    yield [start, end];
    start = end;
  }
}

// A character of several tokens is in the piece of the last of them, and the others are empty. They share one element.
const characterRanges = (pieces, start, stop) => ranges(start, stop, (_, end) => pieces[end - 1]);

// A block ends after a line of the text if one ends soon enough, so that the join between blocks does not show.
function blockRanges(pieces) {
  const isLong = (size, piece) => size >= (piece.endsWith("\n") ? BLOCK_TOKENS : 3 * BLOCK_TOKENS);
  return ranges(0, pieces.length, (start, end) => pieces[end - 1] && isLong(end - start, pieces[end - 1]));
}

// `marks` has the element to put before a token, by the token's index. `token` makes the element for a range of tokens.
function shadedBlock(pieces, [start, stop], marks, token) {
  const block = Object.assign(element("div", "block"), { start });
  const write = (parts, make) => {
    block.replaceChildren();
    for (const [first, end] of parts) {
      for (let index = first; index < end; index++) if (marks.has(index)) block.append(marks.get(index));
      block.append(make(first, end));
    }
  };
  write(ranges(start, stop, (_, end) => marks.has(end)), (first, end) => pieces.slice(first, end).join(""));
  block.shade = () => {
    block.shade = () => {};
    blockObserver.unobserve(block);
    write(characterRanges(pieces, start, stop), token);
  };
  blockObserver.observe(block);
  return block;
}

// Shows a token's figures under the pointer, and lets the arrow keys go from token to token.
function makeInspectable(box, describe) {
  let current = null;
  const inspect = (token, position) => {
    current?.classList.remove("current");
    current = token;
    if (!token) return hideTip();
    token.classList.add("current");
    if (!position) token.scrollIntoView({ block: "nearest" });
    const { left, bottom } = token.getBoundingClientRect();
    showTip(position ?? { clientX: left, clientY: bottom - 12 }, ...describe(token));
  };
  const tokenAt = (index) => {
    const block = [...box.children].findLast((one) => one.start <= index);
    block?.shade();
    return [...(block?.querySelectorAll(".token") ?? [])].find((token) => index < token.end);
  };
  const firstInView = () => {
    const { top } = box.getBoundingClientRect();
    return [...box.querySelectorAll(".token")].find((token) => token.getBoundingClientRect().top >= top) ?? tokenAt(0);
  };
  box.onpointerleave = box.onblur = () => inspect(null);
  box.onpointermove = box.onclick = (event) => inspect(event.target.closest(".token"), event);
  box.onkeydown = (event) => {
    if (event.key === "Escape") inspect(null);
    if (!["ArrowLeft", "ArrowRight"].includes(event.key) || hasModifier(event)) return;
    event.preventDefault();
    inspect(current ? tokenAt(event.key === "ArrowLeft" ? current.start - 1 : current.end) ?? current : firstInView());
  };
  return (index) => {
    const token = tokenAt(index);
    box.focus({ preventScroll: true });
    box.scrollTop += token.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
    inspect(token);
  };
}

// Returns a sample's text, and buttons that go to where each of its spans begins, and to the end of a long one.
function sampleText(sample) {
  const { token_ids: ids, logprobs, weight_versions: spans } = sample;
  const pieces = piecesOf(ids, sample.pieces);
  const marks = new Map(spans.slice(1).map((span) => {
    const node = element("span", "swap");
    node.dataset.version = spanName(span); // The style sheet shows it, so that copied text is the model's alone.
    return [span.start, node];
  }));
  const logprobOf = (start, end) => logprobs.slice(start, end).reduce((sum, logprob) => sum + logprob);
  const token = (start, end) => Object.assign(shaded(pieces[end - 1], logprobOf(start, end)), { start, end });
  const blocks = [...blockRanges(pieces)].map((range) => shadedBlock(pieces, range, marks, token));
  const box = Object.assign(element("div", "text", ...blocks), { tabIndex: 0 });
  const goTo = makeInspectable(box, ({ start, end }) => {
    const [logprob, isOne] = [logprobOf(start, end), end - start === 1];
    const versions = spans.filter((span) => span.start < end && start < span.end).map(spanName).join(" and ");
    return [
      `${JSON.stringify(pieces[end - 1])}, ${isOne ? "id" : "ids"} ${ids.slice(start, end).join(" ")}`,
      `log-probability ${figure(logprob)} (${percent(Math.exp(logprob))})`,
      `${isOne ? "token" : `tokens ${count(start + 1)} to`} ${count(end)}, from version ${versions}`,
    ];
  });
  const jumps = spans.map((span) => {
    const title = `Version ${spanName(span)} drew tokens ${count(span.start + 1)} to ${count(span.end)}`;
    return Object.assign(button("chip version", spanName(span), () => goTo(span.start)), { title });
  });
  if (ids.length > BLOCK_TOKENS) jumps.push(button("chip version", "End", () => goTo(ids.length - 1)));
  return { box, jumps };
}

byId("legend").append(...[1, 0.5, 0.1, 0.01, 0.0001].map((share) => shaded(percent(share), Math.log(share))));

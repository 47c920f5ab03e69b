// A run of tokens as text, with each token shaded by its log-probability and each change of weights marked.

const BLOCK_TOKENS = 400;
const DARKEST_LOGPROB = Math.log(1e-4);

// A group can have half a million tokens. So a block starts as plain text, which the browser can search, and gets an
// element for each token only when it scrolls into view.
const shaders = new WeakMap();
const blockObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    blockObserver.unobserve(target);
    shaders.get(target)();
  }
});

// Without a tokenizer there are no pieces of text, so the ids stand in.
const piecesOf = (ids, pieces) => pieces ?? ids.map((id) => `${id} `);
const spanName = (span) => versionName(span) + (span.stale_kv ? ", over kept KV" : "");

function shaded(text, logprob) {
  const node = element("span", /^\s*\n\s*$/.test(text) ? "token newline" : "token", text);
  node.style.setProperty("--shade", Math.sqrt(Math.max(0, Math.min(1, logprob / DARKEST_LOGPROB))).toFixed(2));
  return node;
}

// A block ends after a line of the text if one ends soon enough, so that the join between blocks does not show.
function* blockRanges(pieces) {
  for (let start = 0, end = 1; end <= pieces.length; end++) {
    const size = end - start;
    if (end === pieces.length || size >= 3 * BLOCK_TOKENS || (size >= BLOCK_TOKENS && pieces[end - 1].endsWith("\n"))) {
      yield [start, end];
      start = end;
    }
  }
}

// `marks` has the element to put before a token, by the token's index. `token` makes a token's own element.
function textBox(pieces, marks = new Map(), token = null) {
  const box = Object.assign(element("div", "text"), { tabIndex: 0 });
  for (const [start, end] of blockRanges(pieces)) {
    const block = element("div", "block");
    const write = (make) => {
      const parts = [];
      for (let index = start; index < end; index++) {
        if (marks.has(index)) parts.push(marks.get(index));
        const part = make(index);
        if (typeof part === "string" && typeof parts.at(-1) === "string") parts[parts.length - 1] += part;
        else parts.push(part);
      }
      block.replaceChildren(...parts);
    };
    write((index) => pieces[index]);
    if (token) {
      shaders.set(block, () => write(token));
      blockObserver.observe(block);
    }
    box.append(block);
  }
  return box;
}

// Returns a sample's text, and for each of its spans a button that scrolls to where it begins.
function sampleText(sample) {
  const { token_ids: ids, logprobs, weight_versions: spans } = sample;
  const pieces = piecesOf(ids, sample.pieces);
  const marks = new Map(spans.slice(1).map((span) => {
    const node = element("span", "swap");
    node.dataset.version = spanName(span); // The style sheet shows it, so that copied text is the model's alone.
    return [span.start, node];
  }));
  const box = textBox(pieces, marks, (index) => Object.assign(shaded(pieces[index], logprobs[index]), { index }));
  box.onpointerleave = hideTip;
  box.onpointermove = (event) => {
    const { index } = event.target;
    if (index === undefined) return hideTip();
    showTip(
      event,
      `${JSON.stringify(pieces[index])}, id ${ids[index]}`,
      `log-probability ${figure(logprobs[index])} (${percent(Math.exp(logprobs[index]))})`,
      `token ${count(index + 1)}, from version ${spanName(spans.find((span) => index < span.end))}`,
    );
  };
  const jumps = spans.map((span) => {
    const jump = () => (span.start ? marks.get(span.start).scrollIntoView({ block: "center" }) : box.scrollTo(0, 0));
    return Object.assign(button("chip", spanName(span), jump), { title: `Tokens ${span.start + 1} to ${span.end}` });
  });
  return { box, jumps };
}

byId("legend").append(...[1, 0.5, 0.1, 0.01, 0.0001].map((share) => shaded(percent(share), Math.log(share))));

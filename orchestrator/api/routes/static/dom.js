// Helpers that every part of the page uses. status_page.py joins the scripts of this folder into one module.

const TONES = { serving: "good", done: "good", keeping: "good", stop: "good", unhealthy: "bad", unreachable: "bad", failed: "bad" };

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms >= 1 ? Math.round(ms) : ms} ms`);
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const mean = (numbers) => numbers.reduce((sum, number) => sum + number / numbers.length, 0);
const clamp = (number, least, most) => Math.max(least, Math.min(most, number));
const percent = (share, digits = 3) => `${Number((100 * share).toPrecision(digits))}%`;
const versionName = ({ version, run }) => (run ? `${version} of run ${run}` : version);

function figure(number, digits = 3) {
  const size = Math.abs(number);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return number.toExponential(1);
  return size >= 1000 ? count(number) : String(Number(number.toPrecision(digits)));
}

function byteSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${figure(bytes / 1024 ** power)} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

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

const tableRow = (title, ...cells) => Object.assign(element("tr", "", ...cells), { title });
const cell = (className, ...children) => element("td", className, ...children);
const badge = (state) => element("span", `badge ${TONES[state] ?? ""}`, state);

const button = (className, text, onclick) => Object.assign(element("button", className, text), { type: "button", onclick });

function meter(share) {
  const bar = element("span", "");
  bar.style.width = `${100 * share}%`;
  return element("span", "meter", bar);
}

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Each option is a value and its text. A list that has not changed is left alone, because it may be open.
function setOptions(id, options, chosen) {
  const select = byId(id);
  const shown = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  }
  if (select.value !== chosen) select.value = chosen;
}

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

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Math.min(Number.MAX_VALUE, ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10) * unit);
}

// The browser has its own uses for such keys: Alt and the left arrow go back, and Ctrl and plus enlarge the page.
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

function showTip({ clientX, clientY }, ...lines) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.map((line) => element("div", "", line)));
  tip.hidden = false;
  tip.style.left = `${clamp(clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clientY + 18 + tip.offsetHeight > innerHeight ? clientY - 18 - tip.offsetHeight : clientY + 18}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

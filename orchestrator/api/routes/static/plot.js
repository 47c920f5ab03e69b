// One plot of a figure by version. health.js chooses the figures and the versions.

const MAX_DOTS = 40;
const MAX_POINTS = 150;
const SNAP_PIXELS = 5;

// A scale starts at zero, unless the values differ too little to be told apart on such a scale.
function scaleOf(values) {
  const [least, most] = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  if (least < most && most - least < Math.abs(most) / 4) {
    const unit = 10 ** Math.floor(Math.log10(most - least));
    return [Math.floor(least / unit) * unit, Math.ceil(most / unit) * unit];
  }
  return [least < 0 ? -roundUp(-least) : 0, most > 0 ? roundUp(most) : least < 0 ? 0 : 1];
}

class Plot {
  // `of` gives a row's value, or null. `on` has what to do when a version is pointed at, opened or zoomed to.
  constructor({ title, unit, of, format = figure, note = () => [] }, on) {
    Object.assign(this, { title, unit, of, format, note, on, pressed: null });
    this.node = byId("plot").content.firstElementChild.cloneNode(true);
    this.svg = this.node.querySelector("svg");
    Object.assign(this.node.querySelector(".name"), { textContent: title, title });
    this.svg.ariaLabel = `${title} by version. The arrow keys choose a version, and plus and minus zoom.`;
    this.svg.onpointerdown = (event) => {
      this.pressed = event.button === 0 ? event : null;
      this.svg.setPointerCapture(event.pointerId);
    };
    this.svg.onpointermove = (event) => this.point(event);
    this.svg.onpointerup = (event) => this.release(event);
    this.svg.onpointerleave = () => this.leave();
  }

  x = (index) => (this.rows.length > 1 ? (1000 * index) / (this.rows.length - 1) : 500);
  y = (value) => 100 * ((this.top - value) / (this.top - this.bottom));
  at = (index, value) => `${this.x(index).toFixed(1)} ${this.y(value).toFixed(1)}`;
  trace = (name, path) => this.node.querySelector(`.${name}`).setAttribute("d", path);

  // A long run has more versions than a plot has pixels. The line then follows the means of neighbours, inside a band
  // from their least to their most, so that one bad version still shows.
  draw(rows) {
    [this.rows, this.values] = [rows, rows.map(this.of)];
    const known = [...rows.keys()].filter((index) => this.values[index] !== null);
    [this.bottom, this.top] = scaleOf(known.map((index) => this.values[index]));
    const size = Math.ceil(known.length / MAX_POINTS);
    const [means, least, most] = [[], [], []];
    for (let start = 0; start < known.length; start += size) {
      const indexes = known.slice(start, start + size);
      const [middle, values] = [mean(indexes), indexes.map((index) => this.values[index])];
      means.push(this.at(middle, mean(values)));
      least.unshift(this.at(middle, Math.min(...values)));
      most.push(this.at(middle, Math.max(...values)));
    }
    this.trace("trend", known.length ? `M${means.join("L")}` : "");
    this.trace("band", size > 1 ? `M${[...most, ...least].join("L")}Z` : "");
    this.trace("dots", known.length > MAX_DOTS ? "" : means.map((point) => `M${point}h0`).join(""));
    this.trace("runs", rows.map((row, index) => (index && row.run > rows[index - 1].run ? `M${this.x(index)} 0V100` : "")).join(""));
    const [top, bottom] = [this.top, this.bottom].map((end) => this.format(end, 6));
    const texts = { top, bottom, first: versionName(rows[0]), last: rows.length > 1 ? versionName(rows.at(-1)) : "" };
    for (const [name, text] of Object.entries(texts)) this.node.querySelector(`.${name}`).textContent = text;
  }

  // With an index of -1, no version is marked, and the plot's caption has the latest value.
  mark(index) {
    const value = index < 0 ? this.values.findLast((one) => one !== null) ?? null : this.values[index];
    this.node.querySelector(".value").textContent = value === null ? "–" : this.format(value);
    this.trace("cursor", index < 0 ? "" : `M${this.x(index)} 0V100`);
    this.trace("point", index < 0 || value === null ? "" : `M${this.at(index, value)}h0`);
  }

  indexAt(clientX) {
    const { left, width } = this.svg.getBoundingClientRect();
    return Math.round(clamp((clientX - left) / width, 0, 1) * (this.rows.length - 1));
  }

  // Where versions crowd, this is the one whose point is nearest to the pointer, so that a spike can be clicked.
  nearest({ clientX, clientY }) {
    const { left, top, width, height } = this.svg.getBoundingClientRect();
    const distance = (index) => this.values[index] === null ? Infinity : Math.hypot(
      left + (width * this.x(index)) / 1000 - clientX,
      top + (height * this.y(this.values[index])) / 100 - clientY,
    );
    let best = this.indexAt(clientX);
    for (let index = this.indexAt(clientX - SNAP_PIXELS), last = this.indexAt(clientX + SNAP_PIXELS); index <= last; index++) {
      if (distance(index) < distance(best)) best = index;
    }
    return best;
  }

  // Returns the first and the last index that a drag has covered, or null for a click.
  dragged({ clientX }) {
    if (!this.pressed || Math.abs(clientX - this.pressed.clientX) <= SNAP_PIXELS) return null;
    const [first, last] = [this.pressed.clientX, clientX].map((x) => this.indexAt(x)).sort((a, b) => a - b);
    return first < last ? [first, last] : null;
  }

  point(event) {
    const [index, range] = [this.nearest(event), this.dragged(event)];
    const [row, value] = [this.rows[index], this.values[index]];
    const shown = value === null ? "no figure" : `${this.format(value)} ${this.unit}`;
    this.on.point(row);
    showTip(event, `Version ${versionName(row)}`, shown, ...this.note(row), counted(row.samples, "finished sample"));
    this.trace("range", range ? `M${this.x(range[0])} 0V100H${this.x(range[1])}V0Z` : "");
  }

  release(event) {
    const range = this.dragged(event);
    if (range) this.on.zoom(...range.map((index) => this.rows[index]));
    else if (this.pressed) this.on.open(this.rows[this.nearest(event)]);
    this.leave();
  }

  leave() {
    this.pressed = null;
    this.trace("range", "");
    hideTip();
    this.on.point(null);
  }
}

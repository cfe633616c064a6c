// A line chart of the selected panel's time series, aligned with the scrubber.
const STREAM_COLOURS = {
  face: "#ff8a65",
  appearance: "#ce93d8",
  temporal: "#64b5f6",
  spatial: "#aed581",
  centre: "#bcaaa4",
  audio: "#fff176",
  direction: "#4dd0e1",
};
const CUT_COLOUR = "#ff5252";
const AXIS_HEIGHT = 20;
const TOP_MARGIN = 6;
const MIN_TICK_SPACING = 70; // pixels

// The colour depends only on the name, so it is the same for every model and page.
function getStreamColour(name) {
  if (Object.hasOwn(STREAM_COLOURS, name)) return STREAM_COLOURS[name];
  const hue = [...name].reduce((hash, character) => (31 * hash + character.codePointAt(0)) % 360, 0);
  return `hsl(${hue} 70% 65%)`;
}

function createSwatch(colour, lineStyle) {
  return createElement("i", { style: `border-top-color:${colour};border-top-style:${lineStyle}` });
}

function createLineSwatch(line) {
  return createSwatch(getStreamColour(line.name), line.isSound ? "dotted" : "solid");
}

class Timeline {
  constructor(firstTime, lastTime, onSeek) {
    Object.assign(this, { firstTime, lastTime, canvas: $("timeline") });
    const style = getComputedStyle(this.canvas);
    this.leftMargin = parseFloat(style.getPropertyValue("--axis-width"));
    this.rightMargin = parseFloat(style.getPropertyValue("--thumb-size")) / 2;
    this.canvas.onclick = ({ offsetX }) => onSeek(this.#toTime(offsetX));
    this.canvas.onpointermove = ({ offsetX }) => this.#showTooltip(offsetX);
    this.canvas.onpointerleave = () => ($("tooltip").hidden = true);
  }

  setPanel(panel) {
    this.panel = panel;
    const entries = panel.timeline.lines.map((line) =>
      createElement("li", {}, createLineSwatch(line), `${line.name}: `, createElement("small", {}, line.meaning)),
    );
    if (panel.metadata.cuts.length) entries.push(createElement("li", {}, createSwatch(CUT_COLOUR, "dashed"), "cut"));
    $("legend").replaceChildren(...entries);
    this.canvas.classList.toggle("empty", !panel.timeline.lines.length);
  }

  draw(cursorTime) {
    const [context, , height] = resetCanvas(this.canvas);
    const { time: times, lines } = this.panel.timeline;
    const bottom = height - AXIS_HEIGHT;
    const toY = (value) => bottom - Math.min(value, 1) * (bottom - TOP_MARGIN);
    const drawLine = (points, colour, dashes = []) => {
      context.beginPath();
      for (const [time, value] of points) context.lineTo(this.#toX(time), toY(value));
      context.strokeStyle = colour;
      context.setLineDash(dashes);
      context.stroke();
    };
    const drawVerticalLine = (time, colour, dashes) => drawLine([[time, 0], [time, 1]], colour, dashes);
    const isInRange = (time) => this.firstTime <= time && time <= this.lastTime;

    Object.assign(context, { fillStyle: "#aab0ba", font: "11px system-ui", textAlign: "right", textBaseline: "middle" });
    for (const value of lines.length ? [0, 0.5, 1] : []) {
      drawLine([[this.firstTime, value], [this.lastTime, value]], "#3a3f48");
      context.fillText(value, this.leftMargin - 6, toY(value));
    }
    for (const time of this.#computeTicks()) {
      drawVerticalLine(time, "#2a2e36");
      context.textAlign = this.#toX(time) > this.canvas.clientWidth - 20 ? "right" : "center";
      context.fillText(`${time} s`, this.#toX(time), bottom + AXIS_HEIGHT / 2);
    }
    context.lineWidth = 1.5;
    for (const line of lines) {
      const points = line.values.map((value, index) => [times[index], value]).filter(([time]) => isInRange(time));
      drawLine(points, getStreamColour(line.name), line.isSound ? [2, 2] : []);
    }
    for (const cut of this.panel.metadata.cuts.filter(isInRange)) drawVerticalLine(cut, CUT_COLOUR, [4, 3]);
    drawVerticalLine(cursorTime, "#fff");
  }

  get #plotWidth() {
    return this.canvas.clientWidth - this.leftMargin - this.rightMargin;
  }

  get #duration() {
    return this.lastTime - this.firstTime;
  }

  #toX(time) {
    return this.leftMargin + ((time - this.firstTime) / this.#duration) * this.#plotWidth;
  }

  #toTime(x) {
    return this.firstTime + Math.max(0, Math.min((x - this.leftMargin) / this.#plotWidth, 1)) * this.#duration;
  }

  // Returns tick times whose step is 1, 2 or 5 times a power of ten.
  #computeTicks() {
    const minStep = (this.#duration * MIN_TICK_SPACING) / Math.max(this.#plotWidth, MIN_TICK_SPACING);
    const power = 10 ** Math.floor(Math.log10(minStep));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep);
    const firstTick = Math.ceil(this.firstTime / step);
    const tickCount = Math.floor(this.lastTime / step) - firstTick + 1;
    return Array.from({ length: tickCount }, (_, index) => Number(((firstTick + index) * step).toPrecision(12)));
  }

  #showTooltip(x) {
    const { time: times, lines } = this.panel.timeline;
    const index = findTimeIndex(times, this.#toTime(x));
    const rows = lines.map((line) => createElement("div", {}, createLineSwatch(line), `${line.name} ${line.values[index].toFixed(2)}`));
    const tooltip = $("tooltip");
    tooltip.replaceChildren(createElement("b", {}, `${times[index].toFixed(2)} s`), ...rows);
    tooltip.hidden = false;
    const fitsOnRight = x + 12 + tooltip.offsetWidth < this.canvas.clientWidth;
    tooltip.style.left = `${fitsOnRight ? x + 12 : x - 12 - tooltip.offsetWidth}px`;
  }
}

// Three views of a value: numbers, a heat map and a histogram.
import { el } from "../../../viz/web/shell.js";

const CELL = { width: 82, height: 20, margin: 44, letter: 6.8 };
const MOST_SCROLL = 4e6; // Pixels. Browsers cannot scroll much further.
const SPECIAL = { 253: "#a05fd6", 254: "#e6b400", 255: "#f0304a" }; // -inf, inf, NaN

/** The tensor's own index, for a position along one axis of a slice of it. */
export const indexOn = ({ start, step }, position) => start + step * position;

/** The tensor's own index of the marked element, or of the only one. Null if there is none. */
export function wholeIndex({ axes, fixed, leading, bad }) {
  if (axes.length && !bad) return null;
  const positions = [...leading, ...(bad ?? [])].slice(-axes.length);
  const index = Object.assign([], fixed);
  axes.forEach((axis, i) => axis.axis === null || (index[axis.axis] = indexOn(axis, positions[i])));
  return index;
}

/** A grid that fetches the window of numbers which is scrolled to. A click marks an element. */
export class Numbers {
  constructor(shell) {
    this.shell = shell;
    this.table = el("table");
    this.extent = el("", {}, this.table);
    this.element = el(".tk-numbers", {
      tabindex: 0,
      "aria-label": "Numbers",
      onscroll: () => this.fetch(),
    }, this.extent);
    new ResizeObserver(() => this.element.clientWidth && this.fetch()).observe(this.element);
  }

  show(value, keepPlace = false) {
    const { size, numbers, axes } = value;
    const [row, column] = value.bad ?? [];
    Object.assign(this, { value, size, rowAxis: axes.at(-2), columnAxis: axes.at(-1) });
    this.table.classList.add("tk-stale");
    this.extent.style.height = `${Math.min(MOST_SCROLL, (size[0] + 1) * CELL.height)}px`;
    this.width = CELL.width;
    this.widen(numbers.cells);
    if (row !== undefined || !keepPlace) {
      const [down, across] = this.axes();
      const centre = ({ pixels, cells, count }, at) =>
        (at >= count ? (pixels * (at - Math.floor(count / 2))) / cells : 0);
      this.element.scrollTo(centre(across, column), centre(down, row));
    }
    const { scrollTop, scrollLeft } = this.element;
    if (!scrollTop && !scrollLeft) this.paint(numbers);
    this.fetch();
  }

  /** Makes the columns wide enough for these numbers, so that no digit is cut off. */
  widen(cells) {
    const { scrollLeft, scrollWidth, clientWidth } = this.element;
    this.width = Math.max(this.width, ...cells.flat().map((text) => Math.ceil((text.length + 1) * CELL.letter)));
    this.extent.style.width = `${Math.min(MOST_SCROLL, this.size[1] * this.width + CELL.margin)}px`;
    const growth = (this.element.scrollWidth - clientWidth) / (scrollWidth - clientWidth);
    if (scrollLeft && growth > 1) this.element.scrollLeft = scrollLeft * growth; // The same columns stay.
  }

  /** For each axis: how far it scrolls in pixels and in cells, and how many cells fit. */
  axes() {
    const { clientHeight, clientWidth, scrollHeight, scrollWidth, scrollTop, scrollLeft } = this.element;
    const axis = (size, fit, pixels, at) => {
      const cells = Math.max(0, size - Math.floor(fit));
      return { pixels, cells, count: Math.max(1, Math.floor(fit)), first: Math.round((cells * at) / pixels) || 0 };
    };
    return [
      axis(this.size[0], clientHeight / CELL.height - 1, scrollHeight - clientHeight, scrollTop),
      axis(this.size[1], (clientWidth - CELL.margin) / this.width, scrollWidth - clientWidth, scrollLeft),
    ];
  }

  async fetch() {
    const [down, across] = this.axes();
    const window = { top: down.first, left: across.first, rows: down.count, columns: across.count };
    const numbers = await this.shell.ask("numbers", window);
    if (numbers) this.paint(numbers);
  }

  paint({ top, left, cells }) {
    this.widen(cells);
    const [down, across] = this.axes();
    const rows = cells.slice(0, down.count).map((row) => row.slice(0, across.count));
    const cell = (text, row, column) => el(/NaN|nan|inf/.test(text) ? "td.tk-odd" : "td", {
      "aria-current": `${[row, column]}` === `${this.value.bad}` && "true",
      onclick: () => {
        this.value.bad = [row, column];
        this.paint({ top, left, cells });
      },
    }, text);
    const heading = (axis, position) => el("th", {}, axis ? `${indexOn(axis, position)}` : "");
    this.table.classList.remove("tk-stale");
    this.table.style.width = `${(rows[0]?.length ?? 0) * this.width + CELL.margin}px`;
    this.table.replaceChildren(
      el("tr", {}, el("th"), (rows[0] ?? []).map((_, j) => heading(this.columnAxis, left + j))),
      ...rows.map((row, i) => el("tr", {}, heading(this.rowAxis, top + i),
        row.map((text, j) => cell(text, top + i, left + j)))));
  }
}

/** Zero is clear, so it suits either theme. NaN and inf are hatched. `onpick` gets an index. */
export function heatMap({ heat: { pixels, size: [height, width], steps, sides, ends }, size, axes }, onpick) {
  const [canvas, specials] = [{ role: "img", "aria-label": "Heat map" }, {}]
    .map((labels) => el("canvas", { width, height, ...labels }));
  [...atob(pixels)].forEach((letter, i) => {
    const code = letter.charCodeAt(0);
    const pen = (SPECIAL[code] ? specials : canvas).getContext("2d");
    const colour = code < 126 ? "25, 167, 181" : "59, 110, 230";
    pen.fillStyle = SPECIAL[code] ?? `rgba(${colour}, ${Math.abs(code / 126 - 1) ** 0.75})`;
    pen.fillRect(i % width, Math.floor(i / width), 1, 1);
  });
  const indexAt = ({ offsetX, offsetY }) => [
    Math.floor((offsetY / canvas.clientHeight) * height) * steps[0],
    Math.floor((offsetX / canvas.clientWidth) * width) * steps[1],
  ].map((at, axis) => Math.max(0, Math.min(at, size[axis] - 1)));
  const covered = (at, side) => {
    const axis = axes.at(side - 2);
    const ends = axis && [at, Math.min(at + steps[side], size[side]) - 1].map((end) => indexOn(axis, end));
    return axis ? [[...new Set(ends)].join(" to ")] : [];
  };
  canvas.addEventListener("pointermove", (event) => {
    canvas.title = `[${indexAt(event).flatMap(covered).join(", ")}]`;
  });
  canvas.addEventListener("click", (event) => onpick(indexAt(event)));
  const style = `max-width: ${64 * width}px; max-height: ${48 * height}px`;
  const scale = `linear-gradient(90deg, ${["#19a7b5", "#0000", "#3b6ee6"].slice(sides[0] + 1, sides[1] + 2)})`;
  const pooled = steps[0] * steps[1] > 1 && el("span", {}, `largest of each ${steps.join("×")}`);
  return el(".tk-plot", {}, el(".tk-heat", { style }, canvas, specials),
    el(".tk-axis", {}, el("span.tk-key", {}, ends[0], el("i.tk-scale", { style: `background: ${scale}` }), ends[1]), pooled));
}

export function histogram({ histogram: found }) {
  if (!found) return el(".tk-empty", {}, "No element is finite.");
  const { counts, edges } = found;
  const most = Math.max(...counts);
  const sign = (i) => (Number(edges[i]) + Number(edges[i + 1]) < 0 ? "negative" : "positive");
  const bars = counts.map((count, i) => el("span", {
    title: `${edges[i]} to ${edges[i + 1]}: ${count.toLocaleString("en")}`,
  }, count > 0 && el(`i.tk-${sign(i)}`, { style: `height: ${(100 * count) / most}%` })));
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => edges[Math.round(share * counts.length)]);
  return el(".tk-plot", {},
    el(".tk-histogram", { role: "img", "aria-label": "Histogram", "data-most": most.toLocaleString("en") }, bars),
    el(".tk-axis", {}, [...new Set(ticks)].map((tick) => el("span", {}, tick))));
}

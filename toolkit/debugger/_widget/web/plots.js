// Three views of a value: numbers, a heat map and a histogram.
import { el } from "../../../viz/web/shell.js";

const CELL = { width: 88, height: 20, margin: 44 };
const MOST_SCROLL = 4e6; // Pixels. Browsers cannot scroll much further.
const SPECIAL = { 253: "#a05fd6", 254: "#e6b400", 255: "#f0304a" }; // -inf, inf, NaN

/** The tensor's own index, for a position along one axis of a slice of it. */
export const indexOn = ({ start, step }, position) => start + step * position;

/** A grid that fetches the window of numbers which is scrolled to. */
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

  show({ size, numbers, axes }, [row, column] = [], keepPlace = false) {
    Object.assign(this, { size, rowAxis: axes.at(-2), columnAxis: axes.at(-1), marked: [row, column] });
    this.table.classList.add("tk-stale");
    this.extent.style.height = `${Math.min(MOST_SCROLL, (size[0] + 1) * CELL.height)}px`;
    this.extent.style.width = `${Math.min(MOST_SCROLL, size[1] * CELL.width + CELL.margin)}px`;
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

  /** For each axis: how far it scrolls in pixels and in cells, and how many cells fit. */
  axes() {
    const { clientHeight, clientWidth, scrollHeight, scrollWidth, scrollTop, scrollLeft } = this.element;
    const axis = (size, fit, pixels, at) => {
      const cells = Math.max(0, size - Math.floor(fit));
      return { pixels, cells, count: Math.max(1, Math.floor(fit)), first: Math.round((cells * at) / pixels) || 0 };
    };
    return [
      axis(this.size[0], clientHeight / CELL.height - 1, scrollHeight - clientHeight, scrollTop),
      axis(this.size[1], (clientWidth - CELL.margin) / CELL.width, scrollWidth - clientWidth, scrollLeft),
    ];
  }

  async fetch() {
    const [down, across] = this.axes();
    const window = { top: down.first, left: across.first, rows: down.count, columns: across.count };
    const numbers = await this.shell.ask("numbers", window);
    if (numbers) this.paint(numbers);
  }

  paint({ top, left, cells }) {
    const [down, across] = this.axes();
    const rows = cells.slice(0, down.count).map((row) => row.slice(0, across.count));
    const cell = (text, row, column) => el(/NaN|nan|inf/.test(text) ? "td.tk-odd" : "td", {
      "aria-current": row === this.marked[0] && column === this.marked[1] && "true",
      title: text,
    }, text);
    const heading = (axis, position) => el("th", {}, axis ? `${indexOn(axis, position)}` : "");
    this.table.classList.remove("tk-stale");
    this.table.style.width = `${(rows[0]?.length ?? 0) * CELL.width + CELL.margin}px`;
    this.table.replaceChildren(
      el("tr", {}, el("th"), (rows[0] ?? []).map((_, j) => heading(this.columnAxis, left + j))),
      ...rows.map((row, i) => el("tr", {}, heading(this.rowAxis, top + i),
        row.map((text, j) => cell(text, top + i, left + j)))));
  }
}

/** Zero is clear, so it suits either theme. NaN and inf are hatched. `onpick` gets an index. */
export function heatMap({ heat: { pixels, size: [height, width], steps, reach }, size, axes }, onpick) {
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
  const pooled = steps[0] * steps[1] > 1 && el("span", {}, `largest of each ${steps.join("×")}`);
  return el(".tk-plot", {}, el(".tk-heat", { style }, canvas, specials),
    el(".tk-axis", {}, el("span.tk-key", {}, `−${reach}`, el("i.tk-scale"), reach), pooled));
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

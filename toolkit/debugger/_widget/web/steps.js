// Plots over steps, which the kernel draws, and the debugger's time axis.
import { button, el, onKeys } from "../../../viz/web/shell.js";

const SNAP = 6; // A click this many pixels from a spike or a NaN means that step.
const DRAG = 8; // Pixels. A shorter drag is a click.

const stepsOf = (area) => area.dataset.steps.split(" ").map(Number);
const areasIn = (host) => [...host.querySelectorAll(".tk-area[data-axis=step]")];

/** Where a step lies in a plot's area, in the page's pixels. */
function positionOf(area, step) {
  const [[first, last], { left, width }] = [stepsOf(area), area.getBoundingClientRect()];
  return left + width * (last > first ? (step - first) / (last - first) : 0.5);
}

/** The step at a position. One pixel may hold many, so a marked one nearby wins. */
function stepAt(area, x) {
  const [[first, last], { left, width }] = [stepsOf(area), area.getBoundingClientRect()];
  const share = Math.max(0, Math.min(1, (x - left) / width));
  const away = (step) => Math.abs(positionOf(area, step) - x);
  const marked = [...area.parentNode.querySelectorAll("[data-step]")].map((flag) => Number(flag.dataset.step));
  const nearest = marked.sort((a, b) => away(a) - away(b))[0];
  return nearest !== undefined && away(nearest) <= SNAP ? nearest : Math.round(first + share * (last - first));
}

function areaUnder(host, { clientX, clientY }) {
  return areasIn(host).find((area) => {
    const { left, right, top, bottom } = area.getBoundingClientRect();
    return clientX > left - SNAP && clientX < right + SNAP && clientY > top - 10 && clientY < bottom + 4;
  });
}

/** Draws an upright line, or a band, over each plot in `host`. With no `from` it goes. */
export function overlay(host, kind, from, to = from, words = "") {
  for (const old of host.querySelectorAll(`.${kind}`)) old.remove();
  if (from == null) return;
  for (const area of areasIn(host)) {
    const [[first, last], [x, y, width, height]] = [stepsOf(area), ["x", "y", "width", "height"].map((key) => Number(area.getAttribute(key)))];
    if (to < first || from > last) continue;
    const [left, right] = [from, to].map((step) => x + width * (last > first ? (step - first) / (last - first) : 0.5));
    const add = (tag, attributes) => {
      const part = area.parentNode.appendChild(document.createElementNS(area.namespaceURI, tag));
      for (const pair of Object.entries({ class: kind, ...attributes })) part.setAttribute(...pair);
      return part;
    };
    add("rect", { x: left - 0.75, y, width: right - left + 1.5, height });
    if (words) add("text", { x: x + width, y: y - 9, "text-anchor": "end" }).textContent = words;
  }
}

/** Makes the plots in `host` answer the pointer: a click picks a step, and a drag a range. */
export function onSteps(host, onpick, onzoom) {
  let press;
  const dragged = ({ clientX }) => onzoom && press && Math.abs(clientX - press.x) > DRAG
    && [press.x, clientX].map((x) => stepAt(press.area, x)).sort((a, b) => a - b);
  host.addEventListener("pointerdown", (event) => {
    const area = event.button === 0 && areaUnder(host, event);
    press = area && { area, x: event.clientX };
  });
  host.addEventListener("pointermove", (event) => {
    const area = areaUnder(host, event);
    const [from, to] = dragged(event) || (area ? [stepAt(area, event.clientX)] : []);
    overlay(host, "tk-pointed", from, to, `step ${[from, to].filter((n) => n != null).map((n) => n.toLocaleString("en")).join(" to ")}`);
  });
  host.addEventListener("pointerleave", () => {
    press = null;
    overlay(host, "tk-pointed");
  });
  host.addEventListener("pointerup", (event) => {
    const [range, { area, x }] = [dragged(event), press || {}];
    press = null;
    if (range) range[0] < range[1] && onzoom(...range);
    else if (area) onpick(stepAt(area, x));
  });
}

/** Calls `draw(width)` when `element` gets a width, or another one. */
export function onWidth(element, draw) {
  let drawn = 0;
  new ResizeObserver(() => {
    const width = element.clientWidth;
    if (width && Math.abs(width - drawn) > 20) draw((drawn = width));
  }).observe(element);
}

/** A strip of the loss, above a slider for the step. */
export class TimeAxis {
  /** `onmove()` is called when `step` has changed, to one that can be opened. */
  constructor(shell, onmove) {
    Object.assign(this, { shell, onmove });
    this.strip = el(".tk-strip");
    this.slider = el("input", {
      type: "range",
      "aria-label": "Step slider",
      oninput: () => this.point(this.slider.valueAsNumber),
      onchange: () => this.go(this.slider.valueAsNumber),
    });
    this.number = el("input", { type: "number", required: "", "aria-label": "Step", onchange: () => this.typed() });
    onKeys(this.number, { Enter: () => this.typed() });
    this.count = el("span");
    this.buttons = [button("‹", "Previous step ([)", () => this.by(-1)), button("›", "Next step (])", () => this.by(1))];
    this.element = el("section.tk-time", { "aria-label": "Steps", hidden: true },
      el(".tk-stepper", {}, "Step", el(".tk-segments", {}, this.buttons[0], this.number, this.buttons[1]), this.count),
      el(".tk-grow", {}, this.strip, this.slider));
    onSteps(this.strip, (step) => this.go(step));
    onWidth(this.strip, async (width) => {
      this.strip.innerHTML = (await shell.ask("strip", { width })) ?? this.strip.innerHTML;
      this.point(this.step);
    });
  }

  /** `axis` has the run's `count` of steps, and the ranges of those that are `kept`. */
  show(axis, step) {
    this.element.hidden = !(this.axis = axis);
    if (!axis) return;
    this.count.textContent = `of ${axis.count.toLocaleString("en")}`;
    for (const input of [this.slider, this.number]) Object.assign(input, { min: 0, max: axis.count - 1 });
    this.point((this.step = step));
  }

  point(step) {
    this.slider.value = this.number.value = step;
    this.buttons.forEach((control, i) => control.setAttribute("aria-disabled", this.nearest(step + 2 * i - 1, 2 * i - 1) === undefined));
    overlay(this.strip, "tk-now", step);
  }

  /** The first step that can be opened, from `step` on in that direction. */
  nearest(step, direction) {
    const ends = this.axis.kept.map(([first, last]) => Math.max(first, Math.min(last, step)));
    return ends.filter((end) => (end - step) * direction >= 0).at(direction > 0 ? 0 : -1);
  }

  by(direction) {
    if (!this.axis) return false;
    const step = this.nearest(this.step + direction, direction);
    if (step !== undefined) this.go(step);
  }

  typed() {
    const step = this.number.valueAsNumber;
    if (this.number.validity.valid) return this.go(step);
    this.shell.complain(`A step is a whole number from 0 to ${this.axis.count - 1}.`, "step");
    this.point(this.step);
  }

  go(step) {
    if (!this.axis || step === this.step) return;
    if (this.nearest(step, 1) === step) {
      this.point((this.step = step));
      return this.onmove();
    }
    this.shell.complain(`Step ${step} was let go, to stay within budget. The steps kept are ${this.axis.words}.`, "step");
    this.point(this.step);
  }
}

/** A run's curves. `onpick(step)` is called on a click, and a drag zooms in. */
export class RunCurves {
  constructor(shell, onpick) {
    this.shell = shell;
    [this.title, this.plots, this.notes] = [el("b"), el(".tk-plots"), el(".tk-notes")];
    this.whole = Object.assign(button("Whole run", "Zoom out", () => this.draw({})), { hidden: true });
    this.element = el("section.tk-run", { "aria-label": "Curves" },
      el(".tk-bar", {}, this.title, el("span.tk-grow", {}, "Click a step to open it, or drag to zoom in."), this.whole),
      this.plots, this.notes);
    onSteps(this.plots, onpick, (first, last) => this.draw({ first, last }));
    onWidth(this.plots, () => this.draw(this.range));
  }

  async draw(range = {}) {
    const reply = await this.shell.ask("curves", { width: this.plots.clientWidth, ...(this.range = range) });
    if (!reply) return;
    this.title.textContent = reply.title;
    this.whole.hidden = range.first === undefined;
    [this.plots.innerHTML, this.notes.innerHTML] = [reply.svg, reply.html];
    this.point(this.step);
  }

  point(step) {
    overlay(this.plots, "tk-now", (this.step = step));
  }
}

// The value pane: what to look at (iteration, slice, leading axes), and how.
import { button, el, field, onKeys } from "../../../viz/web/shell.js";
import { healthLegend } from "./health.js";
import { Numbers, heatMap, histogram } from "./plots.js";

const VIEWS = ["Numbers", "Heat map", "Histogram"];

export class ValuePane {
  /** `around(promise)` is told of each request for a value. */
  constructor(shell, around) {
    Object.assign(this, { shell, around, view: VIEWS[0], wanted: { iteration: [], shard: [] } });
    this.numbers = new Numbers(shell);
    this.tabs = VIEWS.map((view) => button(view, `Show the value as ${view.toLowerCase()}`, () => {
      this.view = view;
      this.paint();
    }));
    const reslice = () => {
      if (this.slice.value !== this.wanted.slice) this.load({ slice: this.slice.value, leading: null });
    };
    this.slice = field("Slice, such as 0, :, -1", { "aria-label": "Slice", onchange: reslice });
    onKeys(this.slice, { Enter: reslice });
    this.sliders = el(".tk-sliders");
    this.body = el(".tk-value-body");
    this.counts = el(".tk-counts");
    this.note = el(".tk-note");
    this.element = el("section.tk-value", { "aria-label": "Value" },
      el(".tk-bar", {}, el(".tk-segments", {}, this.tabs), el(".tk-grow", {}, this.slice)),
      this.sliders, this.body, this.counts, this.note);
    this.say("");
  }

  /** Shows a tensor. The iteration and the shard stay as they were unless they are given. */
  select(name, { iteration, shard, slice, element } = {}) {
    this.slice.value = slice ?? "";
    if (!name) return this.say("This node has no outputs.");
    iteration ??= this.wanted.iteration;
    shard ??= this.wanted.shard;
    return this.load({ name, iteration, shard, element, slice: this.slice.value, leading: null });
  }

  async load(changes, keepPlace = false) {
    const wanted = (this.wanted = { ...this.wanted, ...changes });
    this.body.classList.add("tk-stale");
    const value = await this.around(this.shell.ask("value", wanted));
    if (wanted !== this.wanted) return;
    this.body.classList.remove("tk-stale");
    if (!value) return this.say("Not computed. ", button("Compute", "Try again", () => this.load({})));
    wanted.leading = value.leading;
    this.showSliders(value);
    if (value.reason) return this.say(value.reason);
    this.value = value;
    this.element.dataset.name = wanted.name;
    this.counts.replaceChildren(...(value.health ? healthLegend(value.health) : []));
    if (value.departure) this.counts.append(el("b", {}, `Not as the run recorded it: ${value.departure}.`));
    const statistics = Object.entries(value.statistics ?? {}).map((pair) => pair.join(" "));
    this.note.textContent = this.note.title = [`[${value.shape.join(", ")}]`, ...statistics].join(" · ");
    this.paint(value.bad ?? undefined, keepPlace);
  }

  say(...message) {
    this.value = null;
    this.counts.replaceChildren();
    this.note.textContent = "";
    this.body.replaceChildren(el(".tk-empty", {}, ...message));
  }

  paint(index = this.value?.bad ?? undefined, keepPlace = false) {
    const { value } = this;
    this.tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", VIEWS[i] === this.view));
    if (!value) return;
    if (!value.size[0]) return this.body.replaceChildren(el(".tk-empty", {}, "It has no elements."));
    if (this.view === "Numbers" || !value.heat || !value.shape.length) {
      if (!this.body.contains(this.numbers.element)) this.body.replaceChildren(this.numbers.element);
      return this.numbers.show(value, index, keepPlace);
    }
    this.body.replaceChildren(this.view === "Histogram" ? histogram(value) : heatMap(value, (at) => {
      this.view = "Numbers";
      this.paint(at);
    }));
  }

  showSliders({ loops, leading = [], shape }) {
    const axes = leading.map((at, i) => ({ key: "leading", word: `axis ${i}`, count: shape[i], at }));
    const ranges = [...loops.map((loop) => ({ key: loop.word, ...loop })), ...axes];
    const move = (moved, to) => this.load({
      [moved.key]: ranges.filter(({ key }) => key === moved.key).map((range) => (range === moved ? to : range.at)),
    }, true);
    // A slider that is being dragged must survive, so they are updated where they can be.
    while (this.sliders.children.length > ranges.length) this.sliders.lastChild.remove();
    ranges.forEach(({ word, name, count, at }, i) => {
      const row = this.sliders.children[i] ?? this.sliders.appendChild(el("label", {}, el("span"),
        el("input", { type: "range", min: 0 }), el("input", { type: "number", min: 0 }), el("span")));
      const [label, range, number, last] = row.children;
      Object.assign(label, { textContent: word, title: name ?? "" });
      last.textContent = `of ${count.toLocaleString("en")}`;
      for (const input of [range, number]) {
        Object.assign(input, { max: count - 1, value: at, ariaLabel: word });
        input.oninput = () => {
          if (!input.value || !input.validity.valid) return;
          range.value = number.value = input.value;
          move(ranges[i], Number(input.value));
        };
      }
    });
  }
}

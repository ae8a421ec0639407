// The value pane: what to look at (iteration, slice, leading axes), and how.
import { button, el, field, onKeys } from "../../../viz/web/shell.js";
import { healthLegend } from "./health.js";
import { Numbers, heatMap, histogram, indexOn, wholeIndex } from "./plots.js";
import { onSteps, overlay } from "./steps.js";

const VIEWS = ["Numbers", "Heat map", "Histogram", "Over steps"];
const REDUCTIONS = ["mean", "min", "max", "absmax", "rms", "norm", "std", "sum", "zeros"];
const REPEATS = ["iteration", "shard"];

export class ValuePane {
  /** `around(promise)` is told of each request for a value, and `onstep(step)` of a click in a plot. */
  constructor(shell, around, onstep) {
    Object.assign(this, { shell, around, view: VIEWS[0], wanted: { iteration: [], shard: [] } });
    this.numbers = new Numbers(shell);
    this.tabs = VIEWS.map((view) => button(view, `Show the value as ${view.toLowerCase()}`, () => {
      if (this.view === "Over steps") shell.cancel("series");
      this.view = view;
      this.paint();
    }));
    this.reduce = el("select", { "aria-label": "Reduce by", onchange: () => this.paint() },
      ["", ...REDUCTIONS].map((value) => el("option", { value }, value || "auto")));
    this.series = el(".tk-over-steps");
    onSteps(this.series, onstep);
    const reslice = () => {
      if (this.slice.value !== this.wanted.slice) this.load({ slice: this.slice.value, leading: null });
    };
    this.slice = field("Slice, such as 0, :, -1", { "aria-label": "Slice", onchange: reslice });
    onKeys(this.slice, { Enter: reslice });
    this.sliders = el(".tk-sliders");
    this.body = el(".tk-value-body");
    this.counts = el(".tk-counts");
    this.trouble = el(".tk-trouble");
    this.heading = el("b.tk-grow");
    this.banner = el(".tk-bar.tk-banner", { hidden: true }, this.heading,
      button("Show the value", "Leave the gradient", () => this.load({ gradient: null })));
    this.note = el(".tk-note");
    this.element = el("section.tk-value", { "aria-label": "Value" },
      el(".tk-bar", {}, el(".tk-segments", {}, this.tabs), this.reduce, el(".tk-grow", {}, this.slice)),
      this.banner, this.sliders, this.body, el(".tk-foot", {}, this.counts, this.trouble), this.note);
    this.clear("");
    this.setStep(null);
  }

  /** Says which step of a run the values are of, or null for none. */
  setStep(step) {
    this.step = step;
    this.paint();
  }

  /** Whether the numbers on the page are those of the place that is wanted. */
  get isLoaded() {
    return Boolean(this.value) && !this.element.classList.contains("tk-stale");
  }

  /** What `select` takes to show the same part of the tensor again. */
  get place() {
    const { slice, leading, iteration, shard, gradient } = this.wanted;
    const element = this.isLoaded ? wholeIndex(this.value) : this.wanted.element;
    return { slice, leading, iteration, shard, gradient, element, isReturn: true };
  }

  /**
   * Shows a tensor. The iteration and the shard stay as near as they can unless they are given.
   * With no slice, the kernel follows the place into a neighbour of the tensor that was shown.
   */
  async select(name, place = {}) {
    if (!name) return this.clear("This node has no outputs.");
    const { element, leading = null, gradient = null, isReturn } = place;
    const given = REPEATS.filter((word) => place[word] && !isReturn);
    const inherited = REPEATS.filter((word) => !given.includes(word));
    const [iteration, shard] = REPEATS.map((word) => place[word] ?? this.wanted[word]);
    const follows = this.isLoaded && place.slice == null && !element && !given.length;
    const before = this.place;
    const origin = follows ? { name: this.wanted.name, slice: before.slice, leading: before.leading, element: before.element } : null;
    const slice = (this.slice.value = place.slice ?? "");
    this.isPicked ||= given.length > 0;
    this.trouble.replaceChildren();
    const value = await this.load({ name, iteration, shard, inherited, element, slice, leading, gradient, origin }, Boolean(leading));
    if (!value?.loops.length || gradient !== null) return;
    const isBadHere = value.health?.counts[0] > 0;
    const stays = isReturn || given.length || (value.followed && (this.isPicked || before.element?.length)) || (this.isPicked && isBadHere);
    await this.findTrouble(!stays);
  }

  /** Names the first iteration or shard with NaN or inf, and `goes` there unless the user moves first. */
  async findTrouble(goes) {
    const { wanted } = this;
    const found = await this.around(this.shell.ask("first_bad", { name: wanted.name }, () => {}));
    if (!found || wanted.name !== this.wanted.name || this.wanted.gradient !== null) return;
    const { word, iteration, shard } = found;
    const go = () => {
      this.isPicked = true;
      return this.load({ iteration, shard, leading: null, element: null });
    };
    const where = REPEATS.filter((key) => found[key].length).map((key) => `${key} ${found[key]}`).join(", ");
    this.trouble.replaceChildren(button(`First ${word}: ${where}`, "Go there", go));
    const isThere = REPEATS.every((key) => found[key].every((at, i) => at === wanted[key][i]));
    if (goes && wanted === this.wanted && !isThere) await go();
  }

  /** Shows no tensor, and drops the answer that is on its way. */
  clear(message) {
    this.wanted = { ...this.wanted, name: null };
    delete this.element.dataset.name;
    this.slice.value = "";
    this.banner.hidden = true;
    this.sliders.replaceChildren();
    this.trouble.replaceChildren();
    this.say(message);
  }

  async load(changes, keepPlace = false) {
    const wanted = (this.wanted = { ...this.wanted, origin: null, ...changes });
    if (!wanted.name) return;
    this.element.classList.add("tk-stale");
    const value = await this.around(this.shell.ask("value", wanted));
    if (wanted !== this.wanted) return;
    this.element.classList.remove("tk-stale");
    this.element.dataset.name = wanted.name;
    this.banner.hidden = wanted.gradient === null;
    this.heading.textContent = this.heading.title = value?.heading ?? "Gradient";
    this.showSliders(value ?? { loops: [] });
    if (!value) return this.say("Not computed. ", button("Compute", "Try again", () => this.load({})));
    wanted.leading = value.leading;
    for (const word of REPEATS) {
      const shown = value.loops.filter((loop) => loop.word === word).map(({ at }) => at);
      wanted[word] = [...shown, ...wanted[word].slice(shown.length)];
    }
    if (value.reason) return this.say(value.reason);
    if (wanted.origin) this.slice.value ||= wanted.slice = value.slice;
    wanted.element = value.element;
    this.value = value;
    this.counts.replaceChildren(...(value.health ? healthLegend(value.health) : []));
    if (value.departure) this.counts.append(el("b", {}, `Not as the run recorded it: ${value.departure}.`));
    const statistics = Object.entries(value.statistics ?? {}).map((pair) => pair.join("\u00a0"));
    this.note.textContent = this.note.title = [`[${value.shape.join(", ")}]`, ...statistics].join(" · ");
    this.paint(keepPlace);
    return value;
  }

  say(...message) {
    this.value = null;
    this.element.classList.remove("tk-stale");
    this.counts.replaceChildren();
    this.note.textContent = this.note.title = "";
    this.body.replaceChildren(el(".tk-empty", {}, ...message));
  }

  paint(keepPlace = false) {
    const { value } = this;
    this.tabs.at(-1).hidden = this.step === null || this.wanted.gradient != null;
    if (this.tabs.at(-1).hidden && this.view === "Over steps") this.view = VIEWS[0];
    this.tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", VIEWS[i] === this.view));
    this.reduce.hidden = this.view !== "Over steps";
    if (!value) return;
    if (this.view === "Over steps") return this.plot();
    if (!value.size[0]) return this.body.replaceChildren(el(".tk-empty", {}, "It has no elements."));
    if (this.view === "Numbers" || !value.heat || !value.shape.length) {
      if (!this.body.contains(this.numbers.element)) this.body.replaceChildren(this.numbers.element);
      return this.numbers.show(value, keepPlace);
    }
    this.body.replaceChildren(this.view === "Histogram" ? histogram(value) : heatMap(value, (at) => {
      this.view = "Numbers";
      value.bad = at;
      this.paint();
    }));
  }

  /** The tensor across the run. The plot stays while the kernel says whether it is still right. */
  async plot() {
    const { name, slice } = this.wanted;
    const asked = { name, slice, reduce: this.reduce.value };
    const key = (this.plotting = JSON.stringify(asked));
    const isShown = () => this.plotting === key && this.view === "Over steps" && this.value;
    const say = (...message) => isShown() && this.series.replaceChildren(el(".tk-empty", {}, ...message));
    if (this.plotted !== key) say("Replaying the run…");
    this.plotted = null;
    this.body.replaceChildren(this.series);
    const size = { width: this.body.clientWidth, height: Math.max(50, this.body.clientHeight - 64) };
    const turn = (this.turn = Symbol());
    let failed;
    const reply = await this.shell.ask("series", { ...asked, ...size },
      (error) => say((failed = error)), (html) => isShown() && (this.series.innerHTML = html));
    if (turn !== this.turn || failed || !isShown()) return;
    if (!reply) return this.series.prepend(el(".tk-empty", {}, "Stopped. ", button("Compute", "Try again", () => this.plot())));
    [this.series.innerHTML, this.plotted] = [reply.svg, key];
    if (reply.note) this.series.append(el(".tk-counts", {}, reply.note));
    overlay(this.series, "tk-now", this.step);
  }

  showSliders({ loops, leading = [], shape, axes }) {
    // `at` counts positions in the slice, from 0. What is shown is the tensor's own index.
    const ranges = [
      ...loops.map((loop) => ({ key: loop.word, start: 0, step: 1, size: loop.count, ...loop })),
      ...leading.map((at, i) => {
        const word = axes[i].axis === null ? "new axis" : `axis ${axes[i].axis}`;
        return { key: "leading", word, count: shape[i], at, ...axes[i] };
      }),
    ];
    const move = (moved, to) => {
      moved.at = (to - moved.start) / moved.step;
      const numbers = ranges.filter(({ key }) => key === moved.key).map(({ at }) => at);
      this.isPicked ||= moved.key !== "leading";
      // An inner loop may be shorter in the new iteration of the outer one.
      this.load({ [moved.key]: numbers, inherited: REPEATS }, true);
    };
    // A slider that is being dragged must survive, so they are updated where they can be.
    while (this.sliders.children.length > ranges.length) this.sliders.lastChild.remove();
    ranges.forEach((shown, i) => {
      const { word, name, count, at, size } = shown;
      const row = this.sliders.children[i] ?? this.sliders.appendChild(el("label", {}, el("span"),
        el("input", { type: "range" }), el("input", { type: "number", required: "" }), el("span")));
      const [label, range, number, last] = row.children;
      const [min, max] = [0, count - 1].map((end) => indexOn(shown, end)).sort((a, b) => a - b);
      const step = Math.abs(shown.step);
      Object.assign(label, { textContent: word, title: name ?? "" });
      last.textContent = `of ${size.toLocaleString("en")}`;
      for (const input of [range, number]) {
        Object.assign(input, { min, max, step, value: indexOn(shown, at), ariaLabel: word });
        input.oninput = () => {
          if (input.validity.valid) {
            for (const other of [range, number]) if (other !== input) other.value = input.value;
            return move(shown, input.valueAsNumber);
          }
          // On the way to 200, the box held 20. Its numbers must not stay, or come later.
          this.wanted = { ...this.wanted };
          const problem = !input.value ? "" : shown.key === "leading"
            ? `Index ${input.value} of ${word} is not among those shown. ` : `There is no ${word} ${input.value}. `;
          this.say(`${problem}Give a whole number from ${min} to ${max}${step > 1 ? `, in steps of ${step}` : ""}.`);
        };
      }
    });
  }
}

// The tensor list. Only the rows in view exist, here and in the kernel's replies.
import { button, el, field, onKeys, uniqueId } from "../../../viz/web/shell.js";
import { healthBar } from "./health.js";

const ROW = 22;
const SPARE = 8; // Rows fetched beyond each end of the view.
const COLUMNS = { order: "#", name: "Tensor", op: "Op", size: "Type" };

export class TensorList {
  constructor(shell, onpick) {
    Object.assign(this, { shell, onpick, rows: [], start: 0, total: 0, at: null, id: uniqueId() });
    this.query = { text: "", sort: "order", reverse: false, bad: false, every: false };
    this.filter = field("Filter tensors", { oninput: () => this.change({ text: this.filter.value }) });
    this.badOnly = button("NaN / inf", "List only the tensors with NaN or inf", () => this.scan());
    this.every = button("All", "List every tensor, and not only layers and variables", () =>
      this.change({ every: !this.query.every }));
    this.headings = Object.entries(COLUMNS).map(([sort, words]) =>
      button(words, `Sort by ${sort}`, () =>
        this.change({ sort, reverse: sort === this.query.sort && !this.query.reverse })));
    this.body = el();
    this.scroller = el(".tk-rows", {
      tabindex: 0,
      role: "listbox",
      "aria-label": "Tensors",
      onscroll: () => this.scrolled(),
    }, this.body);
    this.note = el(".tk-note");
    this.element = el("section.tk-list", { "aria-label": "Tensor list" },
      el(".tk-bar", {}, el(".tk-grow", {}, this.filter), this.every, this.badOnly),
      el(".tk-tensor.tk-headings", {}, this.headings, el("span", {}, "Health")),
      this.scroller, this.note);
    new ResizeObserver(() => this.total && this.scrolled()).observe(this.scroller);
    const page = () => Math.floor(this.scroller.clientHeight / ROW);
    onKeys(this.scroller, {
      ArrowDown: () => this.go((this.at ?? -1) + 1),
      ArrowUp: () => this.go((this.at ?? 1) - 1),
      PageDown: () => this.go(this.at + page()),
      PageUp: () => this.go(this.at - page()),
      Home: () => this.go(0),
      End: () => this.go(this.total - 1),
      Enter: () => this.activate(this.at),
      "/": () => this.filter.select(),
    });
    const enter = () => this.scroller.focus() ?? this.go(0);
    onKeys(this.filter, { ArrowDown: enter, Enter: enter });
  }

  get inView() {
    const first = Math.floor(this.scroller.scrollTop / ROW);
    return [first, first + Math.ceil((this.scroller.clientHeight || 330) / ROW) + 1];
  }

  async load(more = {}) {
    const [first, last] = this.inView;
    const window = { start: first - SPARE, count: last - first + 2 * SPARE };
    const reply = await this.shell.ask("rows", { ...this.query, ...window, ...more });
    if (!reply) return;
    Object.assign(this, { rows: reply.rows, start: reply.start, total: reply.total });
    const { text, bad, every } = this.query;
    const kind = text || bad || every ? "" : " layers and variables,";
    const some = kind || reply.total < reply.of ? `${reply.total.toLocaleString("en")}${kind} of ` : "";
    this.note.textContent = `${some}${reply.of.toLocaleString("en")} tensors`;
    if (more.around) this.at = reply.at;
    this.paint();
    if (more.around && this.at !== null) this.scrollTo(this.at, true);
    this.measure();
  }

  async change(query) {
    Object.assign(this.query, query);
    this.at = null;
    this.scroller.scrollTop = 0;
    await this.load({ start: 0 });
    const i = this.rows.findIndex((row) => row.tensor && row.tensor === this.selected);
    if (i < 0 || this.rows[this.at - this.start]?.tensor === this.selected && this.at !== null) return;
    this.at = this.start + i; // The selected tensor stays marked in its new row.
    this.paint();
  }

  async scan() {
    const bad = !this.query.bad;
    if (!bad || (await this.shell.ask("scan")) !== null) await this.change({ bad });
  }

  /** Starts again, on the tensors of another step. */
  async reset() {
    this.rows = [];
    this.body.replaceChildren();
    if (this.query.bad) this.query.bad = (await this.shell.ask("scan")) !== null;
  }

  select(name, title) {
    this.selected = title;
    const stays = this.rows[this.at - this.start]?.tensor === title; // A tensor may have several rows.
    const i = stays ? this.at - this.start : this.rows.findIndex((row) => row.tensor === title);
    if (i < 0) return this.load({ around: name });
    this.at = this.start + i;
    this.paint();
    this.scrollTo(this.at, !this.scroller.matches(":focus, :active"));
  }

  async go(position) {
    const at = Math.max(0, Math.min(this.total - 1, position));
    this.at = at;
    this.scrollTo(at);
    if (!this.rows[at - this.start]) await this.load();
    const row = this.rows[at - this.start];
    if (row && at === this.at) row.tensor ? this.onpick(row.name) : this.paint();
  }

  /** Selects a row's tensor, or lists the leaves of its tree. */
  activate(at) {
    const row = this.rows[at - this.start];
    this.at = at;
    if (row?.tensor) this.onpick(row.name);
    else if (row) this.change({ text: (this.filter.value = `${row.name}/`) });
  }

  scrollTo(at, centred = false) {
    const { scrollTop, clientHeight } = this.scroller;
    const nearest = Math.max((at + 1) * ROW - clientHeight, Math.min(scrollTop, at * ROW));
    const far = centred && Math.abs(nearest - scrollTop) > 1;
    this.scroller.scrollTop = far ? (at + 0.5) * ROW - clientHeight / 2 : nearest;
  }

  scrolled() {
    const [first, last] = this.inView;
    const covered = first >= this.start && Math.min(last, this.total) <= this.start + this.rows.length;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => (covered ? this.measure() : this.load()), 40);
  }

  /** Fills in the health of the rows in view. The kernel drops this for anything more urgent. */
  async measure() {
    const [first, last] = this.inView.map((at) => Math.max(0, at - this.start));
    const rows = this.rows.slice(first, last).filter((row) => !row.health);
    if (!rows.length || this.held) return;
    const found = await this.shell.ask("health", { numbers: rows.map((row) => row.number) });
    found?.forEach((health, i) => {
      rows[i].health = health;
      rows[i].element.lastChild.replaceWith(healthBar(health));
    });
  }

  /** Keeps health from being asked for until `work` is done. */
  async after(work) {
    this.held = (this.held ?? 0) + 1;
    const result = await work;
    this.held -= 1;
    if (result) this.measure(); // Not after Cancel.
    return result;
  }

  isSelected(row, at) {
    return at === this.at && (!row.tensor || row.tensor === this.selected);
  }

  paint() {
    const { sort, reverse, bad, every } = this.query;
    this.every.setAttribute("aria-pressed", every);
    this.badOnly.setAttribute("aria-pressed", bad);
    Object.keys(COLUMNS).forEach((key, i) => {
      this.headings[i].dataset.arrow = key !== sort ? "" : reverse ? " ▾" : " ▴";
    });
    this.body.style.cssText = `height: ${this.total * ROW}px; padding-top: ${this.start * ROW}px`;
    this.body.replaceChildren(...this.rows.map((row, i) => {
      const cut = row.name.search(/[^/]*(\/[0-9]+)*(:[0-9]+)?$/); // An index stays with its list.
      return (row.element = el(".tk-tensor", {
        id: `${this.id}-${this.start + i}`,
        role: "option",
        "aria-selected": `${this.isSelected(row, this.start + i)}`,
        "data-name": row.name,
        onmousedown: () => this.activate(this.start + i),
      }, el("span", {}, `${row.number}`),
      el("span.tk-name", { title: row.name }, el("span", {}, el("bdi", {}, row.name.slice(0, cut))),
        el("span", {}, row.name.slice(cut))),
      el("span", { title: row.op }, row.op), el("span", { title: row.type }, row.type),
      healthBar(row.health)));
    }));
    if (!this.total) this.body.append(el(".tk-empty", {}, bad && !this.query.text
      ? "No tensor has NaN or inf." : "No tensor matches."));
    this.scroller.setAttribute("aria-activedescendant", `${this.id}-${this.at}`);
  }
}

// The graph pane: a toolbar over a canvas. The kernel decides what is drawn.
import { Canvas } from "./canvas.js";
import { Menu, button, el, field, onKeys } from "./shell.js";

const DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };
const MEDIA = { svg: "image/svg+xml", png: "image/png", dot: "text/vnd.graphviz" };

export class GraphPane {
  /**
   * `onpick(name, isDrawn)` hears of each node that the user picks, and calls `select` unless it
   * is drawn already. `ondrawn()` hears of each drawing.
   */
  constructor(shell, onpick, ondrawn = () => {}) {
    Object.assign(this, { shell, onpick, ondrawn, boxes: {}, focus: [] });
    this.canvas = new Canvas("Graph. Arrow keys move, and Enter opens or selects.",
      (event) => this.activate(event.target.closest(".box, .stub, .cluster"), event));
    this.note = el(".tk-note", { "aria-live": "polite" });
    const zoom = el(".tk-segments.tk-zoom", {},
      button("−", "Zoom out (-)", () => this.canvas.zoom(0.8)),
      button("Fit", "Fit the drawing (0)", () => this.canvas.fit()),
      button("+", "Zoom in (+)", () => this.canvas.zoom(1.25)));
    const save = el("select.tk-export", { "aria-label": "Export", onchange: () => this.save(save) },
      el("option", { value: "", hidden: true }, "Export"),
      Object.keys(MEDIA).map((format) => el("option", { value: format }, format.toUpperCase())));
    this.element = el("section.tk-graph", { "aria-label": "Graph" }, this.toolbar(),
      this.canvas.element, zoom, save, this.note);
    this.canvas.element.addEventListener("pointerover", (event) =>
      this.trace(event.target.closest(".box, .stub")));
    this.bindKeys();
  }

  /** Whether to go on with a change, once any work that it needs is done. */
  prepare() {
    return true;
  }

  toolbar() {
    this.search = field("Find a node", {
      oninput: async () => {
        const text = this.search.value;
        const found = text ? await this.shell.ask("search", { text }) : { names: [] };
        if (!found || text !== this.search.value) return;
        menu.show(found.names, 0);
        const more = found.more ? `${found.more.toLocaleString("en")} more not listed. Add a word to narrow the search.` : "";
        this.say(text && !found.names.length ? `Nothing matches “${text}”.` : more);
      },
    });
    const menu = new Menu(this.search, (name, event) => {
      this.canvas.element.focus({ preventScroll: true });
      this.pick(name, event);
    });
    onKeys(this.search, {
      ArrowDown: () => menu.step(1),
      ArrowUp: () => menu.step(-1),
      Enter: (event) => menu.pick(event),
      "Shift+Enter": (event) => void menu.pick(event),
      Escape: () => menu.dismiss(),
    });
    this.modes = [
      button("All", "Show the whole graph (A)", () => this.draw({ focus: [] })),
      button("Around", "Show the selected node's neighbours (N)", () => this.around()),
      button("Path", "Show the paths from the selected node to another (P)", () => this.arm()),
    ];
    this.color = el("select", {
      "aria-label": "Colour by",
      title: "Colour by",
      onchange: () => this.draw({ color: this.color.value }),
    });
    return el(".tk-bar", {}, el(".tk-grow", {}, this.search, menu.element),
      el(".tk-segments", {}, this.modes), this.color);
  }

  bindKeys() {
    const keys = {
      Enter: (event) => this.activate(this.cursor, event),
      "Shift+Enter": (event) => this.activate(this.cursor, event),
      o: () => this.boxes[this.cursor?.dataset.id]?.opens && this.toggle(this.cursor),
      Backspace: () => this.toggle(this.canvas.find(this.boxes[this.cursor?.dataset.id]?.within)),
      "+": () => this.canvas.zoom(1.25),
      "=": () => this.canvas.zoom(1.25),
      "-": () => this.canvas.zoom(0.8),
      0: () => this.canvas.fit(),
      "/": () => this.search.select(),
      a: () => this.draw({ focus: [] }),
      n: () => this.around(),
      p: () => this.arm(),
    };
    for (const [key, [dx, dy]] of Object.entries(DIRECTIONS)) {
      keys[key] = () => this.step([dx, dy]);
      keys[`Shift+${key}`] = () => this.canvas.pan(-80 * dx, -80 * dy);
    }
    onKeys(this.canvas.element, keys);
  }

  /** Marks a node, and opens whatever hides it. */
  select(name, more = {}) {
    this.name = name;
    return this.draw({ reveal: name, ...more });
  }

  pick(name, event) {
    const path = (this.armed || event.shiftKey) && this.name;
    this.armed = false;
    if (path) this.draw({ focus: [this.name, name] });
    else this.onpick(name);
  }

  activate(part, event) {
    if (!part) return;
    const { name, opens } = this.boxes[part.dataset.id] ?? this.stubs[part.dataset.id] ?? {};
    if (name && (!opens || this.armed || event.shiftKey)) return this.pick(name, event);
    if (name) this.onpick((this.name = name), true); // A loop or a call is selected as it opens.
    this.toggle(part);
  }

  toggle(part) {
    if (part) this.draw({ toggle: part.dataset.id }, part.getBoundingClientRect());
  }

  around() {
    if (this.name) this.draw({ focus: [this.name] });
    else this.say("Select a node first.");
  }

  arm() {
    this.armed = Boolean(this.name) && !this.armed;
    this.say(this.armed ? "Now click or find the other end." : this.name ? "" : "Select a node first.");
  }

  async draw(change = {}, anchoredAt = null) {
    const ready = await this.prepare(change);
    const { version, name: selected } = this;
    const reply = ready && await this.shell.ask("draw", { version, selected, ...change });
    if (!reply) return void (this.color.value = this.painted);
    this.version = reply.version;
    if (reply.text) return this.canvas.element.replaceChildren(el("pre", {}, reply.text));
    const refocused = reply.svg && (version == null || `${reply.focus}` !== `${this.focus}`);
    if (reply.svg) this.show(reply);
    this.about = reply.about;
    this.selected?.classList.remove("tk-selected");
    this.selected = this.canvas.find(reply.selected);
    this.selected?.classList.add("tk-selected");
    const anchor = this.canvas.find(reply.anchor);
    this.moveCursor(anchor ? this.firstBoxOf(reply.anchor) : this.selected);
    this.say("");
    this.canvas.whenVisible(() => {
      if (anchor) {
        const box = anchor.getBoundingClientRect();
        const dx = anchoredAt.left + anchoredAt.width / 2 - box.left - box.width / 2;
        this.canvas.pan(dx, anchoredAt.top - box.top);
        return this.canvas.bringIntoView(anchor);
      }
      if (refocused || change.focus) this.canvas.fit(true);
      if (this.selected && !change.color) this.canvas.bringIntoView(this.selected);
    });
  }

  show({ svg, boxes, stubs, focus, color, colors, summary }) {
    Object.assign(this, { boxes, stubs, focus, summary, painted: color });
    this.canvas.element.replaceChildren(this.canvas.sheet);
    this.canvas.show(svg);
    for (const [id, { hue, strength, name }] of Object.entries(boxes)) {
      const part = this.canvas.find(id);
      part.style.setProperty("--tk-hue", hue);
      part.style.setProperty("--tk-strength", `${100 * strength}%`);
      if (name) part.dataset.name = name;
    }
    this.modes.forEach((mode, i) => mode.setAttribute("aria-pressed", i === focus.length));
    this.color.replaceChildren(...colors.map((name) => el("option", { value: name }, `By ${name}`)));
    Object.assign(this.color, { value: color, hidden: colors.length < 2 });
    this.ondrawn();
  }

  /** Removes the drawing, when the next one will be of another graph. */
  clear() {
    this.boxes = {};
    this.canvas.sheet.replaceChildren();
  }

  firstBoxOf(id) {
    return this.canvas.find(Object.keys(this.boxes).find((box) => box === id || this.boxes[box].within === id));
  }

  step(direction) {
    const parts = Object.keys(this.boxes).map((id) => this.canvas.find(id));
    const next = this.cursor ? this.canvas.nearest(this.cursor, parts, direction) : parts[0];
    if (!next) return;
    this.moveCursor(next);
    this.canvas.bringIntoView(next);
    this.say(this.boxes[next.dataset.id].words);
  }

  moveCursor(part) {
    this.cursor?.classList.remove("tk-cursor");
    this.cursor = part;
    part?.classList.add("tk-cursor");
    this.trace(null);
  }

  /** Lights the edges of a box, or the boxes that a stub stands for. */
  trace(hovered) {
    for (const part of this.canvas.sheet.querySelectorAll(".tk-lit")) part.classList.remove("tk-lit");
    const id = (hovered ?? this.selected)?.dataset.id;
    const edges = this.canvas.sheet.querySelectorAll(`.edge:is([data-id^="${id}-"], [data-id$="-${id}"])`);
    const sources = (this.stubs?.[id]?.sources ?? []).map((source) => this.canvas.find(source));
    for (const part of [...edges, ...sources]) part.classList.add("tk-lit");
  }

  say(text) {
    this.note.textContent = this.note.title = text || this.about || this.summary || "";
  }

  async save(select) {
    const format = select.value;
    select.value = "";
    const data = await this.shell.ask("export", { format });
    if (!data) return;
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    const href = URL.createObjectURL(new Blob([bytes], { type: MEDIA[format] }));
    el("a", { href, download: `graph.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}

// The debugger widget. It holds the one selection that every pane shows, and the way back.
import { GraphPane } from "../../../viz/web/graph.js";
import { Shell, button, el, onKeys } from "../../../viz/web/shell.js";
import { Console } from "./console.js";
import { TensorList } from "./list.js";
import { RunCurves, TimeAxis, onSteps } from "./steps.js";
import { ValuePane } from "./value.js";

const MOST_VISITS = 200;

class DebuggerView {
  /** `onstep(step)` is told of each step that the panes move to. */
  constructor(shell, onstep) {
    Object.assign(this, { shell, onstep, visits: [], at: -1 });
    const pick = (name, isDrawn) => this.visit({ name, isDrawn });
    this.list = new TensorList(shell, (name) => pick(`^${name}`));
    this.graph = new GraphPane(shell, pick);
    this.graph.prepare = ({ color }) => color !== "health" || shell.ask("scan").then((n) => n !== null);
    this.time = new TimeAxis(shell, () => this.stepTo());
    this.value = new ValuePane(shell, (work) => this.list.after(work), (step) => this.time.go(step));
    this.console = new Console(shell, (line) => this.run(line));
    onSteps(this.console.output, (step) => this.time.go(step));
    this.back = button("←", "Back (Alt+Left)", () => this.travel(-1));
    this.forward = button("→", "Forward (Alt+Right)", () => this.travel(1));
    [this.title, this.facts, this.step] = [el("b.tk-selection"), el("span.tk-grow"), el("span")];
    this.links = el(".tk-links", { "aria-label": "Inputs and outputs", role: "group", tabindex: -1 });
    this.place = el(".tk-note");
    this.source = el(".tk-source", { "aria-label": "Source", role: "group", tabindex: -1 });
    shell.root.classList.add("tk-debugger");
    shell.root.append(
      el(".tk-bar.tk-top", {}, el(".tk-segments", {}, this.back, this.forward), this.title, this.facts,
        shell.busy, this.step,
        button("×", "Close, and free the tensors", () => shell.send({ kind: "close" }))),
      shell.problem,
      this.time.element,
      el(".tk-panes", {}, this.list.element, this.graph.element,
        el("section.tk-node", { "aria-label": "Node" }, this.links, this.place, this.source),
        this.value.element),
      this.console.element);
    const follow = ({ target }) => this.follow(target.closest("[data-command], [data-select]"));
    shell.root.addEventListener("click", follow);
    onKeys(shell.root, {
      Enter: follow,
      "Alt+ArrowLeft": ({ target }) => !target.matches("[type=text]") && this.travel(-1),
      "Alt+ArrowRight": ({ target }) => !target.matches("[type=text]") && this.travel(1),
      "[": ({ target }) => !target.matches("[type=text]") && this.time.by(-1),
      "]": ({ target }) => !target.matches("[type=text]") && this.time.by(1),
      ":": ({ target }) => !target.matches("input") && this.console.input.focus(),
    });
  }

  /** Moves the panes to a step: the debugger's own, or the one that `epoch` names. */
  async moveTo({ name, epoch }) {
    const step = await this.shell.ask("open", { name: name ?? this.name, epoch });
    if (!step) return null;
    this.leave();
    this.epoch = step.epoch;
    this.step.textContent = step.title;
    this.shell.complain(step.problem);
    const kept = (visit) => step.kept.includes(visit.epoch);
    this.at = this.visits.slice(0, this.at + 1).filter(kept).length - 1;
    this.visits = this.visits.filter(kept);
    // Nothing of the step before may stay under the new title.
    this.graph.version = this.name = undefined;
    this.graph.clear();
    this.console.show(undefined);
    this.value.clear("");
    if (!this.isStepping) this.time.show(step.axis, step.step);
    this.value.setStep(step.axis && step.step);
    this.number = step.step;
    this.onstep?.(step.step);
    await this.list.reset();
    return step;
  }

  /** Starts on a step: the first, or one that `run` or `why` moved to. */
  async open(visit = {}) {
    const first = this.epoch === undefined;
    // The same tensor in another step keeps its slice and its iteration.
    if (!first && !visit.name) visit = { ...visit, place: { ...this.value.place, element: null } };
    const step = await this.moveTo(visit);
    if (!step) return;
    const { name, iteration, shard, element } = step;
    if (!name) this.list.load();
    await this.visit({ ...(first && { iteration, shard, element }), ...visit, name });
  }

  /** Moves to the step that the time axis is at. Those that it passes meanwhile are skipped. */
  async stepTo() {
    if (this.isStepping) return;
    this.isStepping = true;
    let number;
    while (number !== this.time.step) {
      const reply = await this.list.after(this.shell.ask("step", { number: (number = this.time.step) }));
      if (!reply) break;
      if (number === this.time.step) await this.open({ ...reply, shown: this.console.plotted });
    }
    this.isStepping = false;
    this.time.show(this.time.axis, this.number);
  }

  follow(link) {
    if (!link) return false;
    const pane = link.closest(".tk-links, .tk-source, .tk-output");
    pane.focus({ preventScroll: true }); // The link is about to go.
    const { select, command } = link.dataset;
    return select ? this.visit({ name: select }) : this.run(command, pane === this.links);
  }

  /** Runs a command. A `quiet` `ni NAME` only moves the selection. */
  async run(line, quiet = false) {
    let failure;
    const fail = (error) => this.console.show((failure = { line, error }));
    const kind = quiet && /^ni (?!-a )/.test(line) ? "subject" : "command";
    const reply = await this.list.after(this.shell.ask(kind, { line }, fail, (html) => this.console.show({ line, html })));
    if (!reply) { // A `run` that failed or was cancelled may have taken some steps.
      const epoch = await this.shell.ask("epoch");
      return epoch !== null && epoch !== this.epoch && this.open({ shown: failure });
    }
    const { name, slice, iteration, shard, element, gradient, focus, radius, epoch = this.epoch, ...page } = reply;
    const shown = page.html && { shown: { line, ...page } };
    const visit = { name, slice, iteration, shard, element, gradient, focus, radius, ...shown };
    await (epoch === this.epoch ? this.visit(visit) : this.open({ ...visit, epoch }));
  }

  /** Goes to a new place. With no `name`, only the command's output changes. */
  visit({ name, shown = this.console.shown, ...more }) {
    const visit = { ...more, name: name ?? this.name, shown, epoch: this.epoch };
    this.visits = [...this.visits.slice(0, this.at + 1), visit].slice(-MOST_VISITS);
    this.at = this.visits.length - 1;
    return this.travel(0, Boolean(name || more.focus));
  }

  /** Notes where the value pane is, for when Back or Forward comes to this visit again. */
  leave() {
    if (this.current) this.current.place = this.value.place;
    this.current = null;
  }

  async travel(by, moves = true) {
    const visit = this.visits[this.at + by];
    if (!visit) return;
    this.leave();
    if (!moves) this.current = visit;
    this.at += by;
    if (visit.epoch !== this.epoch && !(await this.moveTo(visit))) return;
    if (visit.epoch !== this.epoch) return this.visit({ name: visit.name }); // That step is gone.
    this.back.disabled = this.at === 0;
    this.forward.disabled = this.at === this.visits.length - 1;
    if (visit.shown !== this.console.shown) this.console.show(visit.shown);
    const node = visit.name && moves && (await this.shell.ask("node", { name: visit.name }));
    if (!node) return;
    // A cell, or another view, has run the debugger on.
    if (node.epoch !== this.epoch) return this.open({ name: visit.name });
    this.name = visit.name = node.name;
    this.title.replaceChildren(el("bdi", { dir: "ltr", title: node.title }, node.title));
    this.facts.textContent = node.facts;
    this.links.innerHTML = node.html;
    this.showSource(node.source);
    // A tensor that `why` blamed opens at that element from then on, and not at its first NaN.
    if (visit.element) this.cause = visit;
    const blamed = this.cause?.epoch === this.epoch && this.cause.name === node.name;
    this.current = visit;
    this.value.select(node.tensor && node.name, visit.place ?? { ...visit, element: blamed ? this.cause.element : null });
    this.list.select(node.tensor && node.name, node.title);
    if (!visit.isDrawn) this.graph.select(node.name, { focus: visit.focus, radius: visit.radius });
    visit.isDrawn = false;
  }

  showSource(source) {
    this.place.textContent = source?.label ?? "No source line";
    this.source.replaceChildren(...(source?.lines ?? []).map(([number, text, name]) =>
      el("", { "data-select": name, "aria-current": number === source.line && "true", title: name },
        el(name ? "a" : "span", { role: name && "link", tabindex: name && 0 }, `${number}`), text)));
    const line = this.source.querySelector("[aria-current]");
    if (line) this.source.scrollTop = line.offsetTop - (this.source.clientHeight - line.offsetHeight) / 2;
  }
}

/** Shows the kernel's escaped `html`, such as a diagnosis, and the debugger when it is wanted. */
function showPreface(shell, html) {
  let view;
  const reveal = async (line) => {
    if (!view) {
      opener.remove();
      await (view = new DebuggerView(shell)).open();
    }
    if (line) view.run(line);
  };
  const opener = button("Open the debugger here", "See this tensor, its inputs and its line", () => reveal());
  const preface = el(".tk-preface");
  preface.innerHTML = html;
  preface.append(opener);
  const follow = (event) => {
    const line = event.target.dataset.command;
    if (!line) return false;
    event.stopPropagation();
    reveal(line);
  };
  preface.addEventListener("click", follow);
  onKeys(preface, { Enter: follow });
  shell.root.append(preface);
}

/** Shows a run's curves, and the debugger on the step that is picked in them. */
function showRun(shell) {
  let view;
  const open = async (step) => {
    if (view) return view.time.go(step);
    if (!(await shell.ask("begin", { step })) || view) return;
    await (view = new DebuggerView(shell, (number) => curves.point(number))).open();
  };
  const curves = new RunCurves(shell, open);
  const follow = async (event) => {
    const line = event.target.dataset.command;
    event.stopPropagation();
    await open(Number(line.split(" ").at(-1)));
    if (!line.startsWith("step")) view?.run(line);
  };
  const ifLink = (event) => Boolean(event.target.dataset.command) && void follow(event);
  curves.notes.addEventListener("click", ifLink);
  onKeys(curves.notes, { Enter: ifLink });
  shell.root.append(curves.element, shell.problem, shell.busy);
}

function render({ model, el: host }) {
  const shell = new Shell(model, host);
  shell.ask("preface").then((html) => {
    if (html?.run) showRun(shell);
    else html ? showPreface(shell, html) : new DebuggerView(shell).open();
  });
  return () => shell.dispose();
}

export default { render };

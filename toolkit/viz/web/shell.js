// What both widgets are built from: elements, requests to the kernel, and the status bar.

const LATE = 400; // Milliseconds until an answer counts as late.
const PULSE = 2000; // Milliseconds between checks that the kernel is there, while an answer is late.
const PATIENCE = 5000; // Milliseconds of silence, after which the static view is shown.
const GONE = "The kernel has restarted or stopped, so this is a static view. Run the cell again.";
const SILENT = "The kernel does not answer, so this is a static view. It comes back to life if the "
  + "kernel was only busy. If the kernel has restarted, run the cell again.";

/** An element. Strings among the children stay text. */
export function el(tag = "", attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name || "div");
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function button(text, title, onclick) {
  const words = /\p{L}/u.test(text) ? null : title;
  return el("button", { type: "button", title, "aria-label": words, onclick }, text);
}

export function field(label, attributes = {}) {
  const quiet = { type: "text", spellcheck: "false", autocomplete: "off" };
  return el("input", { ...quiet, placeholder: label, "aria-label": label, ...attributes });
}

/** Runs the action for a key, such as "Enter" or "Shift+Enter". One that returns false passes. */
export function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.isComposing) return;
    const shift = event.shiftKey && event.key.length > 1;
    const action = actions[(event.altKey ? "Alt+" : "") + (shift ? "Shift+" : "") + event.key];
    if (!action || action(event) === false) return;
    event.preventDefault();
    event.stopPropagation();
  });
}

export const uniqueId = () => `tk${Math.random().toString(36).slice(2)}`;

/** The root element of one view, and its line to the kernel. */
export class Shell {
  constructor(model, host) {
    this.model = model;
    this.view = uniqueId(); // The kernel keeps each view's state apart.
    this.waiting = new Map();
    this.newest = {};
    this.bar = el("progress", { "aria-label": "Progress" });
    this.doing = el("span");
    this.busy = el(".tk-busy", { hidden: true, role: "status" }, this.doing, this.bar,
      button("Cancel", "Stop this work (Esc)", () => this.cancel()));
    this.problem = el(".tk-problem", { hidden: true, role: "alert" });
    // The attribute keeps JupyterLab from taking our keys for its own shortcuts.
    this.root = el(".tk-widget.tex2jax_ignore", { "data-lm-suppress-shortcuts": "true", hidden: true });
    onKeys(this.root, { Escape: () => this.waiting.size > 0 && this.cancel() });
    this.notice = el(".tk-notice", { hidden: true, role: "alert" });
    this.standIn = el(".tk-stand-in");
    this.standIn.innerHTML = model.get("static"); // It stays if no kernel ever answers.
    this.standIn.prepend(this.notice);
    host.append(this.root, this.standIn);
    this.listeners = {
      "msg:custom": (message) => this.receive(message),
      comm_live_update: () => this.ask("ping"), // JupyterLab fires it when the kernel restarts.
    };
    for (const [event, listener] of Object.entries(this.listeners)) model.on(event, listener);
    // A reload disposes of no view. A page that is `persisted` may come back.
    this.onhide = ({ persisted }) => persisted || this.send({ kind: "leave" });
    window.addEventListener("pagehide", this.onhide);
    this.ask("ping");
  }

  send(message) {
    try {
      this.model.send({ ...message, view: this.view, known: this.known });
    } catch { // The widget's comm was disposed of with its kernel.
      this.gone = true;
      this.showStatic(GONE);
    }
  }

  /**
   * The kernel's answer, or null if the request failed, was cancelled or is out of date.
   * `onpreview` gets the escaped HTML of a long answer so far.
   */
  ask(kind, args = {}, onerror = (text) => this.complain(text, kind), onpreview = null) {
    if (this.complainer === kind) this.complain("");
    const id = (this.newest[kind] = uniqueId());
    this.send({ id, kind, args });
    this.timer ??= setTimeout(() => this.wonder(), LATE);
    this.root.setAttribute("aria-busy", "true");
    return new Promise((resolve) => this.waiting.set(id, { kind, resolve, onerror, onpreview }));
  }

  /** An answer is late: the kernel is at work on it, is busy with a cell, or is gone. */
  async wonder() {
    if (this.busy.hidden) this.showProgress("Working");
    this.silence ??= setTimeout(() => this.gone || this.showStatic(SILENT), PATIENCE);
    const { timer } = this;
    await this.ask("ping");
    if (timer === this.timer) this.timer = setTimeout(() => this.wonder(), PULSE);
  }

  /** Controls that get no answer would stand over old numbers, so they go until one comes. */
  showStatic(notice) {
    if (this.root.contains(document.activeElement)) this.focused = document.activeElement;
    Object.assign(this.notice, { textContent: notice, hidden: false });
    this.root.hidden = true;
    this.root.after(this.standIn);
  }

  showLive() {
    clearTimeout(this.silence);
    this.root.hidden = false;
    this.standIn.remove();
    if (document.activeElement === document.body) this.focused?.focus({ preventScroll: true });
    this.silence = this.focused = null;
  }

  receive({ id, progress, preview, result, error }) {
    const request = this.waiting.get(id);
    if (!request) return; // Another view of this widget asked.
    this.known ||= request.kind !== "ping"; // The kernel now holds state for this view.
    this.showLive();
    if (progress) return this.showProgress(...progress);
    if (preview) return this.newest[request.kind] === id && request.onpreview?.(preview);
    this.waiting.delete(id);
    if (!this.waiting.size) {
      clearTimeout(this.timer);
      this.timer = null;
      this.busy.hidden = true;
      this.root.setAttribute("aria-busy", "false");
    }
    const current = this.newest[request.kind] === id;
    if (error && current) request.onerror(error);
    request.resolve(current ? (result ?? null) : null);
  }

  showProgress(what, done, total) {
    this.busy.hidden = false;
    this.doing.textContent = `${what}…`;
    if (total) Object.assign(this.bar, { max: total, value: done });
    else this.bar.removeAttribute("value");
  }

  /** Shows a problem until it is dismissed, or until the next request of the same `kind`. */
  complain(text, kind) {
    this.complainer = kind;
    this.problem.hidden = !text;
    this.problem.replaceChildren(el("span", {}, text),
      button("×", "Dismiss", () => this.complain("")));
  }

  /** Stops all of this view's work, or only that of one kind. */
  cancel(only) {
    if (!only) this.doing.textContent = "Cancelling…";
    this.send({ kind: "cancel", args: { only } });
  }

  dispose() {
    clearTimeout(this.timer);
    clearTimeout(this.silence);
    for (const [event, listener] of Object.entries(this.listeners)) this.model.off(event, listener);
    window.removeEventListener("pagehide", this.onhide);
    this.send({ kind: "leave" });
  }
}

/** A list of choices under an input, which the arrow keys walk. */
export class Menu {
  constructor(input, onpick) {
    this.input = input;
    this.onpick = onpick;
    this.element = el(".tk-menu", { id: uniqueId(), role: "listbox" });
    input.setAttribute("role", "combobox");
    input.setAttribute("aria-controls", this.element.id);
    input.addEventListener("blur", () => this.show([]));
    this.show([]);
  }

  show(choices, at = -1) {
    this.choices = choices;
    this.element.hidden = !choices.length;
    this.input.setAttribute("aria-expanded", choices.length > 0);
    this.element.replaceChildren(...choices.map((choice, i) => el("", {
      id: `${this.element.id}-${i}`,
      role: "option",
      onmousedown: (event) => {
        event.preventDefault();
        this.at = i;
        this.pick(event);
      },
    }, choice)));
    this.moveTo(at);
  }

  moveTo(at) {
    this.at = at;
    [...this.element.children].forEach((row, i) => row.setAttribute("aria-selected", i === at));
    const row = this.element.children[at];
    this.input.setAttribute("aria-activedescendant", row?.id ?? "");
    if (row) this.element.scrollTop = row.offsetTop - this.element.clientHeight / 2;
  }

  // These three return false when the menu has no use for the key.

  step(by) {
    const count = this.choices.length;
    return count > 0 && this.moveTo((Math.max(this.at, by < 0 ? 0 : -1) + by + count) % count);
  }

  pick(event) {
    const choice = this.choices[this.at];
    this.show([]);
    return choice !== undefined && void this.onpick(choice, event);
  }

  dismiss() {
    return this.choices.length > 0 && this.show([]);
  }
}

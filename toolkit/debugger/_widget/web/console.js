// The command line, with its completion and history, and the output of the last command.
import { Menu, button, el, field, onKeys } from "../../../viz/web/shell.js";

export class Console {
  /** `onrun(line)` runs a command that was typed. */
  constructor(shell, onrun) {
    Object.assign(this, { shell, onrun, history: [], at: 0 });
    this.input = field("Type a command, such as lt, li -r NAME, why or help. Tab completes.", {
      "aria-label": "Command",
      oninput: () => this.menu.dismiss(),
    });
    this.menu = new Menu(this.input, (word) => this.fill(`${word} `));
    this.output = el(".tk-output", { hidden: true, tabindex: 0, role: "log", "aria-label": "Output" });
    this.pager = el(".tk-bar.tk-pager", { hidden: true });
    this.element = el("section.tk-console", { "aria-label": "Commands" },
      el(".tk-bar", {}, el("b", { "aria-hidden": "true" }, "›"),
        el(".tk-grow", {}, this.input, this.menu.element)),
      this.output, this.pager);
    const walk = (by) => () => (this.menu.step(by) === false ? this.recall(by) : true);
    onKeys(this.input, {
      Enter: (event) => (this.menu.pick(event) === false ? this.submit() : true),
      // On an empty line, Tab moves on as it does elsewhere.
      Tab: () => this.menu.step(1) !== false || (Boolean(this.input.value.trim()) && this.complete()),
      ArrowUp: walk(-1),
      ArrowDown: walk(1),
      Escape: () => this.menu.dismiss(),
    });
  }

  submit() {
    const line = this.input.value.trim();
    this.input.value = "";
    if (line && line !== this.history.at(-1)) this.history.push(line);
    this.at = this.history.length;
    if (line) this.onrun(line);
  }

  recall(by) {
    if (this.at === this.history.length) this.draft = this.input.value;
    this.at = Math.max(0, Math.min(this.history.length, this.at + by));
    this.input.value = this.history[this.at] ?? this.draft;
  }

  async complete() {
    const line = this.input.value;
    const found = await this.shell.ask("complete", { line });
    if (!found?.words.length || line !== this.input.value) return;
    this.head = found.head;
    const [first, ...others] = found.words;
    if (!others.length) return this.fill(`${first} `);
    let shared = first;
    for (const word of others) while (!word.startsWith(shared)) shared = shared.slice(0, -1);
    if ((this.head + shared).startsWith(line) && !shared.startsWith("'")) this.fill(shared);
    this.menu.show(found.words);
  }

  fill(word) {
    this.input.value = this.head + word;
  }

  /** The output, if it is a plot over steps. That holds for every step, as no other does. */
  get plotted() {
    return this.shown?.line.startsWith("plot ") ? this.shown : undefined;
  }

  /** Shows a page of output or an error under its command. The kernel has escaped `html`. */
  show(shown) {
    this.shown = shown;
    this.output.hidden = !shown;
    this.pager.hidden = !(shown?.length > shown?.rows);
    if (!shown) return;
    const { line, html, error, output, start, rows, length } = shown;
    const body = el(error ? ".tk-error" : "", { role: error && "alert" }, error);
    if (html) body.innerHTML = html;
    this.output.replaceChildren(el(".tk-echo", {}, `› ${line}`), body);
    this.output.scrollTop = 0;
    if (this.pager.hidden) return;
    const turn = (words, to) => Object.assign(button(words, `${words} page`, async () => {
      const page = await this.shell.ask("page", { output, start: to });
      if (!page) return;
      this.show({ line, ...page });
      this.output.focus({ preventScroll: true });
    }), { disabled: to < 0 || to >= length });
    const [from, until, all] = [start + 1, Math.min(length, start + rows), length].map((n) => n.toLocaleString("en"));
    this.pager.replaceChildren(turn("Previous", start - rows), turn("Next", start + rows),
      `Rows ${from} to ${until} of ${all}`);
  }
}

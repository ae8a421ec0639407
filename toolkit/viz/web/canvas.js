// A drawing that pans and zooms.
import { el } from "./shell.js";

const READABLE = 0.78; // The smallest scale at which a drawing is first shown.
const NATURAL = 1.2;
const MARGIN = 8;

export class Canvas {
  constructor(label, onclick) {
    this.at = { x: 0, y: 0, scale: 1 };
    this.sheet = el(".tk-sheet");
    this.element = el(".tk-canvas", { tabindex: 0, role: "application", "aria-label": label },
      this.sheet);
    this.element.addEventListener("pointerdown", (down) => this.drag(down, onclick));
    this.element.addEventListener("wheel", (event) => {
      // Until someone clicks in the drawing, the wheel goes on scrolling the notebook.
      if (!event.ctrlKey && !this.element.matches(":focus")) return;
      event.preventDefault();
      const frame = this.element.getBoundingClientRect();
      const factor = Math.exp(-Math.max(-100, Math.min(100, event.deltaY * (event.ctrlKey ? 4 : 1))) / 500);
      this.zoom(factor, event.clientX - frame.left, event.clientY - frame.top);
    }, { passive: false });
    // A view can be drawn before it is on the page, when nothing has a size yet.
    this.observer = new ResizeObserver(() => this.whenVisible());
    this.observer.observe(this.element);
  }

  whenVisible(action = this.postponed) {
    this.postponed = this.element.clientWidth ? null : action;
    if (!this.postponed) action?.();
  }

  /** Shows Graphviz's SVG, in which the kernel has escaped every word, at one pixel a point. */
  show(markup) {
    this.sheet.innerHTML = markup;
    const svg = this.sheet.firstElementChild;
    ({ width: this.width, height: this.height } = svg.viewBox.baseVal);
    svg.setAttribute("width", this.width);
    svg.setAttribute("height", this.height);
    for (const title of svg.querySelectorAll("title")) title.remove();
    for (const part of svg.querySelectorAll("[id]")) {
      part.dataset.id = part.id; // Ids would clash with those of other drawings on the page.
      part.removeAttribute("id");
    }
  }

  find(id) {
    return this.sheet.querySelector(`[data-id="${id}"]`);
  }

  drag(down, onclick) {
    if (down.button) return;
    const start = { ...this.at };
    const released = new AbortController();
    const on = (type, action) => this.element.addEventListener(type, action, { signal: released.signal });
    let moved = false;
    this.element.setPointerCapture(down.pointerId);
    on("pointermove", (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      moved ||= Math.hypot(dx, dy) > 4;
      if (moved) this.place({ x: start.x + dx, y: start.y + dy });
    });
    on("pointerup", () => moved || onclick(down));
    on("lostpointercapture", () => released.abort());
  }

  place(changes) {
    const { x, y, scale } = Object.assign(this.at, changes);
    this.sheet.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  pan(dx, dy) {
    this.place({ x: this.at.x + dx, y: this.at.y + dy });
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const scale = Math.max(0.03, Math.min(4, this.at.scale * factor));
    const ratio = scale / this.at.scale;
    this.place({ scale, x: x - (x - this.at.x) * ratio, y: y - (y - this.at.y) * ratio });
  }

  /** Shows all of the drawing or, if that would be too small to read, its top. */
  fit(readable = false) {
    const { clientWidth: width, clientHeight: height } = this.element;
    const whole = Math.min(width / this.width, height / this.height, NATURAL);
    const scale = readable && whole < READABLE
      ? Math.max(READABLE, Math.min(1, width / this.width)) : whole;
    const y = Math.max(0, (height - this.height * scale) / 2);
    this.place({ scale, x: (width - this.width * scale) / 2, y });
  }

  /** Pans to a part that is out of sight, leaving no needless blank at the drawing's edges. */
  bringIntoView(part) {
    const [box, frame, sheet] = [part, this.element, this.sheet.firstElementChild]
      .map((element) => element.getBoundingClientRect());
    const shift = (low, high) => {
      if (box[low] >= frame[low] + MARGIN && box[high] <= frame[high] - MARGIN) return 0;
      const toCentre = Math.max((frame[low] + frame[high] - box[low] - box[high]) / 2,
        frame[low] - box[low]);
      const limits = [frame[low] - sheet[low], frame[high] - sheet[high]].sort((a, b) => a - b);
      return Math.max(limits[0], Math.min(limits[1], toCentre));
    };
    this.pan(shift("left", "right"), shift("top", "bottom"));
  }

  /** The nearest of `parts` in a direction, such as [0, 1] for down. */
  nearest(from, parts, [dx, dy]) {
    const centre = (part) => {
      const box = part.getBoundingClientRect();
      return [box.left + box.width / 2, box.top + box.height / 2];
    };
    const [x, y] = centre(from);
    const distance = (part) => {
      const [px, py] = centre(part);
      const along = (px - x) * dx + (py - y) * dy;
      return along < 2 ? Infinity : along + Math.abs((px - x) * dy) / 2 + 3 * Math.abs((py - y) * dx);
    };
    const ranked = parts.map((part) => [distance(part), part]).sort((a, b) => a[0] - b[0]);
    return ranked.find(([far]) => far < Infinity)?.[1];
  }
}

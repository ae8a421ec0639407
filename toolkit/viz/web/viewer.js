// The graph viewer as a widget by itself.
import { GraphPane } from "./graph.js";
import { Shell } from "./shell.js";

const NOTEBOOK_BARS = 130; // The height of the menus and toolbars round a notebook.

function render({ model, el: host }) {
  const shell = new Shell(model, host);
  let height = 0;
  const graph = new GraphPane(shell, (name, isDrawn) => isDrawn || graph.select(name), () => {
    const room = Math.max(400, Math.min(820, window.innerHeight - NOTEBOOK_BARS));
    const wanted = Math.max(220, Math.min(room, 1.2 * graph.canvas.height + 70));
    if (wanted > height) graph.element.style.height = `${(height = wanted)}px`;
  });
  shell.root.classList.add("tk-viewer");
  shell.root.append(shell.problem, graph.element, shell.busy);
  graph.draw();
  return () => shell.dispose();
}

export default { render };

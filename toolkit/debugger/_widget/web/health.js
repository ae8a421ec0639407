// The health bar. Its kinds keep their order, and the bad ones have stripes and words too.
import { el } from "../../../viz/web/shell.js";

const KINDS = ["nan", "neg-inf", "negative", "zero", "positive", "pos-inf"];

export function healthBar(health) {
  if (!health?.counts) return el("span.tk-health", { title: health?.reason }, health ? "–" : "…");
  const { counts, words } = health;
  const total = counts.reduce((a, b) => a + b) || 1;
  const parts = KINDS.map((kind, i) => counts[i] > 0 &&
    el(`i.tk-${kind}`, { style: `flex-grow: ${(100 * counts[i]) / total}` })).filter(Boolean);
  const alarm = counts[0] ? "NaN" : counts[1] + counts[5] ? "inf" : "";
  return el("span.tk-health", { title: words, role: "img", "aria-label": words },
    el("span", {}, parts), alarm && el("b", {}, alarm));
}

/** The bar's legend, with the count of each kind that is present. */
export function healthLegend({ counts }) {
  const words = ["NaN", "−inf", "negative", "zero", "positive", "+inf"];
  return KINDS.map((kind, i) => counts[i] > 0 && el("span.tk-key", {},
    el(`i.tk-${kind}`), `${counts[i].toLocaleString("en")} ${words[i]}`)).filter(Boolean);
}

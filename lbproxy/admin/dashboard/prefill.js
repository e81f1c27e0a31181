// Where prefill goes: the causes of the prompt tokens that were not cached.

import { andMore, el, heading, panel, row, small, table, toned } from "./dom.js";
import { compact, percent, ranked, sum } from "./format.js";

const FIRST_ROWS = 4;
const MEANINGS = {
  new: "not sent before",
  changed: "sent before, behind other text",
  evicted: "its backend had dropped it",
  moved: "computed on another backend",
  reset: "lost to a restart",
};
let showsAll = false;

export function renderPrefill(status) {
  const { causes, rows, more_rows } = status.prefill;
  const toggle = () => { showsAll = !showsAll; renderPrefill(status); };
  const shown = showsAll ? rows : rows.slice(0, FIRST_ROWS);
  panel("#prefill", rows.length, () => [
    heading("Where prefill goes", "The uncached prompt tokens of requests that ended in the last five minutes."),
    largestCause(rows),
    row(...Object.keys(MEANINGS).filter(cause => causes[cause]).map(cause => row(
      toned(`swatch cause-${cause}`), `${percent(causes[cause] / sum(Object.values(causes)))} ${cause}`,
      small(MEANINGS[cause])))),
    table(["Tenant and model", "Prefilled", "Causes", "Largest avoidable cause"], shown.map(cellsOf)),
    rows.length > FIRST_ROWS &&
      el("button", { onclick: toggle }, showsAll ? "Show fewer" : `Show ${rows.length - FIRST_ROWS} more`),
    showsAll && andMore(more_rows),
    shown.some(isPredicted) && small("≈ marks a prediction: the backends report no cached tokens. " +
      "vLLM does with --enable-prompt-tokens-details."),
  ]);
}

const isPredicted = ({ causes, predicted_tokens }) => predicted_tokens > sum(Object.values(causes)) / 10;

function largestCause(rows) {
  const [worst] = rows.filter(each => each.advice).sort((a, b) => b.advice.tokens - a.advice.tokens);
  if (!worst) return el("p", {}, el("b", {}, "Nearly all prefill is new text."));
  const model = rows.some(each => each.model !== worst.model) ? `, model ${worst.model}` : "";
  return el("p", {}, el("b", {}, `Tenant ${worst.tenant}${model}: ${worst.advice.finding}`),
    ` ${worst.advice.cure}`, isPredicted(worst) && " (Predicted.)");
}

function cellsOf(each) {
  const { tenant, model, prompt_tokens, causes, advice } = each, total = sum(Object.values(causes));
  return [
    el("div", {}, tenant, small(model)),
    el("div", {}, toned("figure", isPredicted(each) && "≈", compact(total)),
      small(`${percent(total / prompt_tokens)} of its tokens`)),
    el("div", {},
      el("div", { class: "causes" }, ...ranked(causes).map(([cause, tokens]) =>
        el("i", { class: `cause-${cause}`, style: `flex:${tokens}` }))),
      small(ranked(causes).map(([cause, tokens]) => `${percent(tokens / total)} ${cause}`).join(", "))),
    advice ? el("div", {}, advice.finding, small(advice.cure)) : toned("idle", "None."),
  ];
}

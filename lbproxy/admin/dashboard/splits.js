// A fleet with roles: its two pools, and which prompts were split.

import { isServing } from "./condition.js";
import { el, heading, panel, stack, table, toned } from "./dom.js";
import { compact, number, sum } from "./format.js";
import { shareBars } from "./placement.js";

const OUTCOMES = {
  split: "a prefill backend computed the prompt",
  short: "the decoder lacked too little",
  unsupported: "the request cannot be split",
  backlog: "the prefill pool was too busy",
  unavailable: "one pool had no backend",
  prefill_failed: "the prefill leg failed",
  no_handle: "the connector gave no handle",
  transfer_failed: "the decoder could not pull the blocks",
  abandoned: "the request ended between its legs",
};
export const SPLIT_FAULTS = ["prefill_failed", "no_handle", "transfer_failed"];

export const roleOf = backend => backend.role ?? "decode";

export function renderSplits({ backends, splits }) {
  const pool = role => {
    const those = backends.filter(backend => roleOf(backend) === role);
    const serving = those.filter(isServing).length, total = field => sum(those.map(each => each[field]));
    return [
      role, toned(serving ? "figure" : "figure warn", `${number(serving)} of ${number(those.length)}`),
      toned("figure", number(total("load"))), toned("figure", compact(total("pending_tokens"))),
    ];
  };
  panel("#splits", splits, () => [
    heading("Prefill and decode", "Prompts of the last minute. Those that were not split were served whole."),
    el("div", { class: "columns" },
      stack(table(["Pool", "Serving", "Open requests", "Tokens to prefill"], ["prefill", "decode"].map(pool))),
      stack(...shareBars(splits, OUTCOMES, SPLIT_FAULTS))),
  ]);
}

// The working set against the caches: the picture that says "add a GPU".

import { highest, spark } from "./charts.js";
import { $, el, fill, heading, row, small, stack, toned } from "./dom.js";
import { compact, count, duration, percent, some } from "./format.js";

// Hits begin to fall at about three quarters, because answers and pauses need room too.
const CROWDED = 0.75, FIRST_POOLS = 3;
let showsAll = false;

export const toneOfFill = ratio => ratio > 1 ? "bad" : ratio > CROWDED ? "warn" : "";
export const ratioOf = ({ working_set, capacity }) => capacity ? working_set / capacity : NaN;

export function renderCaches(status) {
  const { caches } = status, shown = showsAll ? caches : caches.slice(0, FIRST_POOLS);
  fill($("#caches"),
    heading("Caches", "The tokens of live conversations, against what the backends can keep."),
    ...shown.map(pool => poolView(pool, status.backends)),
    !caches.length && toned("idle", "No model is known yet."),
    caches.length > FIRST_POOLS && el("button", { onclick: () => { showsAll = !showsAll; renderCaches(status); } },
      showsAll ? "Show the fullest" : `Show all ${caches.length}`));
}

function poolView(pool, backends) {
  const { models, working_set, capacity, waiting, longest_wait, history } = pool;
  const ratio = ratioOf(pool), tone = toneOfFill(ratio);
  const own = backends.filter(backend => backend.up && backend.models?.includes(models[0]));
  const top = 1.15 * highest([capacity, ...history.flatMap(step => step.slice(0, 2))]);
  const figures = capacity ? [
    el("b", { class: `ratio ${tone}` }, percent(ratio)),
    small(`${compact(working_set)} of ${compact(capacity)} tokens`,
      own.some(backend => !backend.cache.given) && ", a guess: not every backend gives its size"),
  ] : [toned("bad", "No backend is fit.")];
  return stack(
    el("div", { class: "heading" }, el("h3", {}, some(models)), ...figures,
      waiting > 0 && toned("warn end", `${count(waiting, "request")} waiting for room, for up to ${duration(longest_wait)}`)),
    el("div", { class: "chart" },
      spark(history.map(step => step[0]), { top, tone, limits: history.map(step => step[1]) })),
    row(small("5 min ago"), el("small", { class: "end" }, "working set ─  capacity ╌"), el("small", { class: "end" }, "now")),
    ratio > 1 && el("p", {}, `To hold them all, add ${count(lacking(pool, own), "backend")} like these.`));
}

const lacking = (pool, backends) => Math.ceil((ratioOf(pool) - 1) * backends.length);

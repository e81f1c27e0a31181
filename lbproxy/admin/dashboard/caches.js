// The working set against the caches: the picture that says "add a GPU".

import { highest, spark } from "./charts.js";
import { $, andMore, el, fill, heading, row, small, stack, toned } from "./dom.js";
import { compact, count, duration, percent, some } from "./format.js";

// Hits begin to fall at about three quarters, because answers and pauses need room too.
const CROWDED = 0.75, FIRST_POOLS = 3;
let showsAll = false;

export const toneOfFill = ratio => ratio > 1 ? "bad" : ratio > CROWDED ? "warn" : "";
export const ratioOf = ({ working_set, capacity }) => capacity ? working_set / capacity : NaN;

export function renderCaches(status) {
  const { caches } = status, shown = showsAll ? caches : caches.slice(0, FIRST_POOLS);
  const toggle = () => { showsAll = !showsAll; renderCaches(status); };
  fill($("#caches"),
    heading("Caches", "The tokens of live conversations, against what the backends can keep (dashed)."),
    ...shown.map(pool => poolView(pool, status.backends)),
    caches.length ? row(small("5 min ago"), el("small", { class: "end" }, "now"))
      : toned("idle", "No model is known yet."),
    caches.length > FIRST_POOLS &&
      el("button", { onclick: toggle }, showsAll ? "Show the fullest" : `Show ${caches.length - FIRST_POOLS} more`),
    showsAll && andMore(status.more_caches));
}

function poolView(pool, backends) {
  const { role, models, working_set, capacity, waiting, longest_wait } = pool;
  const ratio = ratioOf(pool), tone = toneOfFill(ratio);
  const steps = [...pool.history.slice(0, -1), [working_set, capacity]];
  const isGuess = backends.some(backend => backend.up && !backend.cache.given &&
    (backend.role === "prefill") === (role === "prefill") && backend.models?.includes(models[0]));
  const lacking = Math.ceil((ratio - 1) * pool.backends);
  const notes = [
    waiting && `${count(waiting, "request")} waiting for room, the longest for ${duration(longest_wait)}.`,
    lacking > 0 && !isGuess && `Add ${count(lacking, "backend")} like these to fit all conversations.`,
  ].filter(Boolean);
  return stack(
    el("div", { class: "heading" }, el("h3", {}, some(models), role && toned("tag", role)),
      capacity ? el("b", { class: `ratio ${tone}` }, percent(ratio)) : toned("idle", "No backend is in use."),
      capacity > 0 && small(`${compact(working_set)} of ${compact(capacity)} tokens`,
        isGuess && ", by a guess: not every backend gives its cache's size")),
    notes.length > 0 && el("p", { class: "warn" }, notes.join(" ")),
    el("div", { class: "chart" }, spark(steps.map(step => step[0]), {
      top: 1.1 * highest(steps.flatMap(step => step.slice(0, 2))), tone, limits: steps.map(step => step[1]),
    })));
}

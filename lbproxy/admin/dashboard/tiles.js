// The fleet's headline figures.

import { MEASURES, measure, spark } from "./charts.js";
import { isServing } from "./condition.js";
import { $, el, fill, small } from "./dom.js";
import { count, duration, number, percent, sum } from "./format.js";
import { waitingInAll } from "./queue.js";

const tile = (title, value, detail, curve, tone) => el("section", { "aria-label": title },
  small(title), el("b", { class: tone }, value), small(detail), curve);

export function renderTiles(status) {
  const { backends, history, outcomes, step_seconds } = status;
  const trend = (title, kind, detail) => {
    const { text, curve } = measure(kind, history, step_seconds);
    return tile(title, text, detail, spark(curve, { top: MEASURES[kind].top }));
  };
  // Refusals and clients that left count for neither side, or a flood of 429s would hide failures.
  const { minute } = outcomes, ended = minute.served + minute.failed;
  const serving = backends.filter(isServing).length, drained = backends.filter(b => b.drained).length;
  const lost = backends.filter(backend => !backend.drained && !isServing(backend)).length;
  const retries = sum(Object.values(outcomes.retries)), resumed = outcomes.resumes.resumed ?? 0;
  const failedShares = outcomes.history.map(step => step[1] / (step[0] + step[1]));
  fill($("#tiles"),
    tile("Failed", ended ? percent(minute.failed / ended) : "–",
      `${number(minute.failed)} of ${number(ended)} in a minute`,
      spark(failedShares, { tone: failedShares.some(Boolean) ? "bad" : "" }), minute.failed ? "bad" : null),
    tile("Retried · resumed", `${number(retries)} · ${number(resumed)}`, "in a minute",
      spark(outcomes.history.map(step => step[4] + step[5])), retries + resumed ? "warn" : null),
    trend("Requests/s", "rate",
      `${number(sum(backends.map(backend => backend.load)) - status.queue.in_load)} open, ${number(waitingInAll(status))} waiting`),
    trend("Mean TTFT", "ttft", status.typed_ttft === null ? "of streams" : `typed turns: ${duration(status.typed_ttft)}`),
    trend("Cache hits", "cache", "of prompt tokens"),
    tile("Backends serving", el("span", {}, number(serving), small(` of ${number(backends.length)}`)),
      drained ? `${number(drained)} drained` : count(new Set(backends.flatMap(b => b.models ?? [])).size, "model"),
      null, !serving && !backends.some(b => b.on_hold) ? "bad" : lost ? "warn" : null));
}

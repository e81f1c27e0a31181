// Curves and bars, and the figures that they are drawn from.

import { el } from "./dom.js";
import { duration, number, percent } from "./format.js";

const STEPS = 60, MINUTE_STEPS = 12, SMOOTHED_STEPS = 3;

// A step is [requests, prompt tokens, cached tokens, TTFT in ms, streams timed].
export const MEASURES = {
  rate: {
    of: (sums, seconds) => sums[0] / seconds,
    text: rate => rate < 100 ? rate.toFixed(1) : number(rate),
  },
  cache: { of: sums => sums[2] / sums[1], text: percent, top: 1 },
  ttft: { of: sums => sums[3] / sums[4] / 1000, text: duration },
};

/** The last minute's `value` and `text`, and the `curve`. NaN where there is nothing to measure. */
export function measure(kind, history, stepSeconds) {
  const over = steps => MEASURES[kind].of(
    steps.reduce((sums, step) => sums.map((n, i) => n + step[i]), [0, 0, 0, 0, 0]),
    steps.length * stepSeconds);
  const value = over(history.slice(-MINUTE_STEPS));
  return {
    value,
    text: Number.isNaN(value) ? "–" : MEASURES[kind].text(value),
    get curve() {
      return history.map((_, i) => over(history.slice(Math.max(0, i + 1 - SMOOTHED_STEPS), i + 1)));
    },
  };
}

export const highest = values => values.reduce((top, value) => value > top ? value : top, 1e-9);

/** The last five minutes, with now at the right. `limits` are levels to compare with. */
export function spark(values, { top = highest(values), tone = "", limits = [] } = {}) {
  const point = (value, i, all) => [STEPS - all.length + i, (1 - value / top).toFixed(3)];
  const runs = [[]];
  values.forEach((value, i) =>
    Number.isFinite(value) ? runs.at(-1).push(point(value, i, values)) : runs.push([]));
  const drawn = runs.filter(run => run.length);
  const line = run => `M${run[0]}L${run.join(" ")}`;
  const area = run => `${line(run)}V1H${run[0][0]}Z`;
  return el("svg", {
    class: `spark ${tone}`, viewBox: `0 0 ${STEPS - 1} 1`, preserveAspectRatio: "none",
    "aria-hidden": true,
  },
  el("path", { class: "area", d: drawn.map(area).join("") }),
  el("path", { class: "line", d: drawn.map(line).join("") }),
  limits.length > 0 && el("path", { class: "mark", d: line([[0, point(limits[0], 0, limits)[1]], ...limits.map(point)]) }));
}

export function bar(share, { mark, tone = "" } = {}) {
  return el("span", { class: `bar ${tone}` },
    el("i", { style: `width:${Math.min(1, share) * 100}%` }),
    mark != null && el("u", { style: `left:${mark * 100}%` }));
}

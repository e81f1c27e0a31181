// The table of backends, and the map of a large fleet.

import { drainButton } from "./actions.js";
import { ratioOf, toneOfFill } from "./caches.js";
import { MEASURES, bar, highest, measure, spark } from "./charts.js";
import { TONES } from "./condition.js";
import { demoButtons } from "./demo.js";
import { $, el, fill, row, small, toned } from "./dom.js";
import { compact, count, number, percent, some } from "./format.js";
import { pointAt } from "./placement.js";
import { rowsAreInUse } from "./steady.js";

export const PAGE_ROWS = 12;
const view = { status: null, sort: "Backend", limit: PAGE_ROWS, shown: [], rows: new Map() };

const measured = (kind, backend) => measure(kind, backend.history, view.status.step_seconds);
const trouble = backend => TONES.indexOf(backend.condition.tone);
const SORT_KEYS = {
  "Backend": backend => view.status.backends.length > PAGE_ROWS && trouble(backend),
  "State": trouble,
  "Load / bound": backend => backend.load,
  "Requests/s": backend => measured("rate", backend).value,
  "Cache hits": backend => measured("cache", backend).value,
  "Working set": backend => ratioOf(backend.cache),
  "Mean TTFT": backend => measured("ttft", backend).value,
};

/** `rearrange` is for the user's own changes to the order, which apply at once. */
export function renderBackends(status, rearrange = !rowsAreInUse()) {
  view.status = status;
  view.shown = rearrange ? arranged(status.backends) : inPlace(status.backends);
  const { shown } = view, tops = { load: highest(shown.map(b => Math.max(b.load, b.bound ?? 0))) };
  for (const kind in MEASURES) {
    tops[kind] = MEASURES[kind].top ?? highest(shown.flatMap(b => measured(kind, b).curve));
  }
  view.rows = new Map(shown.map(backend => [backend.name, backendRow(backend, tops)]));
  const rows = [...view.rows.values()], present = [...$("#backends").children];
  if (!rows.length) {
    const text = status.backends.length ? "No backend matches." : "The fleet has no backends yet.";
    rows.push(el("tr", {}, el("td", { colspan: 8, class: "idle" }, text)));
  }
  // A row that is put in again loses its focus, so those that can stay do.
  const firstMoved = rows.findIndex((each, i) => each !== present[i]);
  const staying = firstMoved < 0 ? rows.length : firstMoved;
  present.slice(staying).forEach(each => each.remove());
  $("#backends").append(...rows.slice(staying));
  for (const th of $("#columns").children) {
    th.ariaSort = th.textContent === view.sort ? "descending" : null;
  }
  renderMap(status.backends);
}

function arranged(backends) {
  const words = $("#filter").value.toLowerCase().split(/\s+/);
  const matching = backends.filter(({ name, condition, models, role }) => {
    const text = [name, condition.label, models, role].join(" ").toLowerCase();
    return words.every(word => text.includes(word));
  });
  const keys = new Map(matching.map(backend => [backend, SORT_KEYS[view.sort](backend) || 0]));
  $("#more").hidden = matching.length <= view.limit;
  $("#more").textContent = `Show more (${view.limit} of ${number(matching.length)})`;
  return matching.sort((a, b) => keys.get(b) - keys.get(a)).slice(0, view.limit);
}

/** The same rows with their latest figures. One that has left keeps its place, and new ones go last. */
function inPlace(backends) {
  const latest = new Map(backends.map(backend => [backend.name, backend]));
  const condition = { label: "removed", tone: "idle", reason: "" };
  const kept = view.shown.map(old => latest.get(old.name) ?? { ...old, condition, gone: true });
  return [...new Set([...kept, ...arranged(backends)])].slice(0, view.limit);
}

function backendRow(backend, tops) {
  const { name, load, bound, condition } = backend;
  const tr = view.rows.get(name) ??
    el("tr", { onmouseenter: () => pointAt(name), onmouseleave: () => pointAt(null) });
  const trend = (label, kind, isGuess) => {
    const { value, text, curve } = measured(kind, backend), guessed = isGuess && value >= 0;
    return el("td", { "data-label": label }, row(
      el("span", { class: "figure", title: guessed ? "Predicted: it reports no figure" : null },
        guessed && "≈", text),
      spark(curve, { top: tops[kind] })));
  };
  const limit = bound == null ? null : Math.floor(bound);
  const cap = view.status.queue.limits.max_backend_inflight;
  const weight = backend.weight === 1 ? "" : `weight ${number(backend.weight, 2)} · `;
  fill(tr,
    el("td", {}, row(
      el("span", { class: "swatch", style: `background:${backend.colour}` }),
      el("div", {}, el("span", {}, name), backend.role && toned("tag", backend.role),
        small(weight, backend.models ? some(backend.models) : "models unknown")))),
    el("td", {}, toned(`dot ${condition.tone}`, condition.label), small(condition.reason)),
    el("td", { "data-label": "Load / bound", title: `${count(backend.pending_tokens, "token")} to prefill` },
      row(toned("figure", `${load} / ${limit ?? "–"}`), bar(load / tops.load, {
        mark: limit && limit / tops.load, tone: bound != null && load > bound ? "warn" : "",
      })),
      cap && small(backend.inflight >= cap ? toned("warn", `at its cap of ${cap}`) : `cap ${cap}`)),
    trend("Requests/s", "rate"),
    trend("Cache hits", "cache", backend.cache_source === "predicted"),
    workingSet(backend.cache),
    trend("Mean TTFT", "ttft"),
    el("td", {}, !backend.gone &&
      row(...demoButtons(backend, view.status), drainButton(backend, view.status.backends))));
  return tr;
}

function workingSet(cache) {
  const ratio = ratioOf(cache), tone = toneOfFill(ratio);
  return el("td", { "data-label": "Working set" },
    row(toned(`figure ${tone}`, percent(ratio)), spark(cache.history, { top: highest([1, ...cache.history]), tone })),
    small(`of ${cache.given ? "" : "≈"}${compact(cache.capacity)} tokens`));
}

function renderMap(backends) {
  const busiest = highest(backends.map(backend => backend.load / backend.weight));
  $("#map").hidden = backends.length <= PAGE_ROWS;
  fill($("#map"), ...backends.map(backend => el("i", {
    class: backend.condition.tone,
    style: trouble(backend) ? null : `opacity:${0.2 + 0.5 * backend.load / backend.weight / busiest}`,
    title: `${backend.name}: ${backend.condition.label}, load ${backend.load}`,
    onclick: () => { $("#filter").value = backend.name; rearrange(); },
  })));
}

const rearrange = () => renderBackends(view.status, true);
$("#columns").append(...Object.keys(SORT_KEYS).map(name => el("th", {},
  el("button", { onclick: () => { view.sort = name; rearrange(); } }, name))),
el("th", { "aria-label": "Actions" }));
$("#filter").oninput = rearrange;
$("#more").onclick = () => { view.limit += 100; rearrange(); };

// What a request would meet, were it sent now.

import { api } from "./api.js";
import { $, el, fill, small, table, toned } from "./dom.js";
import { clock, count, duration, number } from "./format.js";

const FIRST_CANDIDATES = 8;
const HEADS = ["Backend", "Cached tokens", "Tokens to prefill first", "Load", "Score (lowest wins)"];

let fleetNow = "", answered = null; // The latter: when, and for which fleet.

/** All that decides whether and where a request can go, but for load and caches. */
const fleetOf = ({ backends, aliases }) => JSON.stringify([
  backends.map(({ name, up, standing, weight, models }) => [name, up, standing, weight, models]),
  aliases.map(({ alias, targets }) => [alias, targets.map(({ model, share }) => [model, share])]),
]);

export function renderExplain(status) {
  fleetNow = fleetOf(status);
  if (answered && !answered.isOutdated && answered.fleet !== fleetNow) {
    answered.isOutdated = true;
    show(answered.explanation, FIRST_CANDIDATES);
  }
  renderModels(status);
}

function renderModels({ backends, aliases }) {
  const select = $("#model"), chosen = select.value;
  const named = [...backends.flatMap(backend => backend.models ?? []), ...aliases.map(each => each.alias)];
  const models = [...new Set(named)].sort();
  if (String(models) !== String([...select.options].map(option => option.value))) {
    select.replaceChildren(...models.map(name => new Option(name, name, false, name === chosen)));
  }
  select.hidden = !models.length;
}

function verdict({ choice, reason, wait, refusal }) {
  if (refusal?.code === "backend_refused") {
    return toned("bad", `vLLM would probably refuse it: ${refusal.message}`);
  }
  if (refusal) return toned("bad", `It would be refused with ${refusal.status}: ${refusal.message}`);
  if (!wait) return `It would go to ${choice} (${reason})`;
  return toned("warn", `It would wait${wait.timeout ? `, for up to ${duration(wait.timeout)}` : ""}: ` +
    `${wait.why}. Already waiting: ${number(wait.waiting)}.`);
}

function show(explanation, limit) {
  const { choice, candidates, prompt_tokens } = explanation;
  const rows = candidates.slice(0, limit).map(each => [
    el("div", {}, el(each.backend === choice ? "b" : "span", {}, each.backend),
      small([each.ring_first && "owns the prefix", !each.within_bound && "over the bound"]
        .filter(Boolean).join(", "))),
    ...[each.cached_tokens, each.pending_tokens, each.load].map(n => number(n)),
    each.score == null ? "–" : number(each.score),
  ]);
  const isWhole = limit >= candidates.length;
  fill($("#explanation"),
    answered.isOutdated && el("p", { class: "dot warn" }, "The fleet has changed since this answer. Explain again."),
    el("h2", {}, verdict(explanation)),
    small(`As of ${clock(answered.time)}. About ${count(prompt_tokens, "token")}.`,
      !explanation.refusal && " Only vLLM checks all of a body.",
      explanation.may_split && " A prefill backend would compute them first, unless that pool is too busy."),
    rows.length > 0 && table(HEADS, rows),
    candidates.length > FIRST_CANDIDATES &&
      el("button", { onclick: () => show(explanation, isWhole ? FIRST_CANDIDATES : Infinity) },
        isWhole ? "Show fewer" : `Show all ${number(candidates.length)} candidates`));
}

$("#explain").onsubmit = async event => {
  event.preventDefault();
  // Whatever opens like a body is sent as one, so that a slip in it is reported.
  const text = $("#prompt").value, section = $("#explanation"), isBody = /^\s*(\[\s*)?\{/.test(text);
  const message = { model: $("#model").value || undefined, messages: [{ role: "user", content: text }] };
  try {
    const explanation = await api("explain", isBody ? text : JSON.stringify(message));
    answered = { explanation, time: new Date(), fleet: fleetNow };
    show(explanation, FIRST_CANDIDATES);
  } catch (error) {
    answered = null;
    fill(section, el("p", { class: "bad" }, `No explanation: ${error.message}`));
  }
  section.hidden = false;
  section.scrollIntoView({ block: "nearest" });
};

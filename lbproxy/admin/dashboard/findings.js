// The lines under the top one: each trouble, with where it is and why.

import { unservedTargets } from "./aliases.js";
import { isInTrouble, isPaused } from "./condition.js";
import { el, panel } from "./dom.js";
import { dominates, meaningOf, saidBy, whereOf } from "./errors.js";
import { count, duration, number, percent, some, sum, tally } from "./format.js";
import { SPLIT_FAULTS } from "./splits.js";

const LATELY_SECONDS = 20; // The three steps behind the top line, and the one under way.
const LONG_WAIT_SECONDS = 5, MAX_OF_A_KIND = 3;

export function renderFindings(status) {
  const findings = [
    ofShutdown, ofModels, ofAliases, ofErrors, ofBackends, ofCaches, ofSplits, ofLimits, ofWaits, ofFiles,
  ].flatMap(find => find(status));
  panel("#findings", findings.length, () => findings.map(([tone, lead, rest]) =>
    el("li", { class: `dot ${tone}` }, el("b", {}, lead), rest)));
}

export const longWaits = ({ queue }) => queue.lanes.filter(lane => lane.longest_wait >= LONG_WAIT_SECONDS);

export function unservedModels({ backends }) {
  const modelsOf = those => new Set(those.flatMap(backend => backend.models ?? []));
  const served = modelsOf(backends.filter(each => each.up && !each.hanging_seconds || isPaused(each)));
  return [...modelsOf(backends)].filter(model => !served.has(model));
}

/** The first few findings of a kind, and a line that counts the rest. */
function firstFew(findings, rest) {
  const more = findings.length - MAX_OF_A_KIND;
  if (more <= 0) return findings;
  return [...findings.slice(0, MAX_OF_A_KIND), [findings[MAX_OF_A_KIND][0], `And ${number(more)} more`, rest]];
}

function ofShutdown({ drain_seconds_left: left }) {
  return left === null ? [] : [["warn", "It is finishing its open requests",
    `. Those that are still open in ${duration(left)} end with an error.`]];
}

function ofModels(status) {
  const models = unservedModels(status);
  return models.length ? [["bad", `No backend serves ${some(models)}.`]] : [];
}

function ofAliases(status) {
  return firstFew(unservedTargets(status).map(({ alias, model, share }) => ["warn", `No backend serves ${model}`,
    `, which is meant to get ${percent(share)} of the alias ${alias}.`]), ": see Aliases.");
}

function ofErrors({ outcomes: { errors, lately }, time }) {
  const matters = ({ ending, time: last }) => ending === "failed"
    ? lately.failed || time - last < LATELY_SECONDS : dominates(lately, ending);
  const failuresFirst = (a, b) => (b.ending === "failed") - (a.ending === "failed");
  return firstFew(errors.filter(matters).sort(failuresFirst).map(error => [
    error.ending === "failed" ? "bad" : "warn",
    `${count(error.count, "request")} in the last minute: ${meaningOf(error)}.`,
    ` ${whereOf(error)} ${saidBy(error)}`,
  ]), ": see Errors by cause.");
}

function ofBackends({ backends }) {
  const alike = Map.groupBy(backends.filter(isInTrouble), b => `${b.condition.label} ${b.cause}`);
  return firstFew([...alike.values()].sort((a, b) => b.length - a.length).map(those => {
    const [{ name, cause, condition: { tone, label, reason } }] = those;
    if (those.length === 1) return [tone, `${name} is ${label}`, ` (${reason}).`];
    const names = some(those.map(backend => backend.name));
    return [tone, `${number(those.length)} backends are ${label}`, `${cause && ` (${cause})`}: ${names}.`];
  }), ": see Backends.");
}

function ofCaches({ backends }) {
  const names = those => some(those.map(backend => backend.name));
  const thrashing = backends.filter(each => each.thrashing), shared = backends.filter(each => each.foreign_traffic);
  const lost = percent(Math.max(...thrashing.map(backend => backend.thrashing)));
  return [
    thrashing.length > 0 && ["warn", `The caches of ${names(thrashing)} are thrashing`,
      `: up to ${lost} of prompt tokens were computed there before, and have been dropped. ` +
      "Add backends or cache."],
    shared.length > 0 && ["warn", `Requests that this replica did not send are on ${names(shared)}`,
      ", so no conversation waits for room in a cache there. If they come from other replicas, " +
      "give all of them one LBPROXY_REDIS_URL."],
  ].filter(Boolean);
}

function ofSplits({ splits }) {
  const faults = tally(Object.fromEntries(SPLIT_FAULTS.map(fault => [fault, splits?.[fault]])));
  return faults ? [["warn", "Splits failed in the last minute", `, and decoders stepped in: ${faults}.`]] : [];
}

function ofLimits({ tenants, outcomes, limited_tenants }) {
  const limited = tenants.filter(each => each.limited).map(each => each.tenant);
  const refused = sum(outcomes.errors.filter(e => e.code === "rate_limit_exceeded").map(e => e.count));
  return limited.length ? [["warn", `At a limit: ${some(limited, 3, limited_tenants)}`,
    `. ${count(refused, "request")} refused in the last minute.`]] : [];
}

function ofWaits(status) {
  return firstFew([...Map.groupBy(longWaits(status), lane => lane.model)].map(([model, lanes]) => {
    const longest = duration(Math.max(...lanes.map(lane => lane.longest_wait)));
    return ["warn", `Requests${model ? ` for ${model}` : ""} have waited up to ${longest}`, `: ${lanes[0].why}.`];
  }), ": see Waiting.");
}

function ofFiles({ reload_failed, settings_warnings }) {
  return [
    ...Object.entries(reload_failed).map(([setting, fault]) => ["warn",
      `LBPROXY_${setting.toUpperCase()} failed to reload`, `, so its last good content is in use: ${fault}`]),
    ...firstFew(settings_warnings.map(warning => ["warn", "Check the settings", `: ${warning}`]), ": see the log."),
  ];
}

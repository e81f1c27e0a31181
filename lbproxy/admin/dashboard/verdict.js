// Whether clients are being served, and if not, where and why.

import { isInTrouble } from "./condition.js";
import { el, panel } from "./dom.js";
import { dominates, meaningOf, whereOf } from "./errors.js";
import { count, duration, number, percent, some, sum, tally } from "./format.js";
import { waitingInAll } from "./queue.js";
import { SPLIT_FAULTS } from "./splits.js";

const LATELY_SECONDS = 20, LONG_WAIT_SECONDS = 5, MAX_OF_A_KIND = 3;
const SERIOUS_SHARE = 0.05; // As in the alert on server errors.

/** Returns the headline as [tone, text], and lists the findings behind it. */
export function renderVerdict(status) {
  const findings = [
    unservedFindings, errorFindings, backendFindings, splitFindings, limitFindings, waitFindings,
  ].flatMap(find => find(status));
  panel("#findings", findings.length, () => findings.map(([tone, lead, rest]) =>
    el("li", { class: `dot ${tone}` }, el("b", {}, lead), rest)));
  return headline(status);
}

function headline(status) {
  const { backends, outcomes } = status, { lately } = outcomes;
  const share = ending => lately[ending] / sum(Object.values(lately));
  const unserved = unservedModels(status), held = backends.filter(isHeld).length;
  const troubled = backends.filter(isInTrouble).length - held;
  if (!backends.length) return ["bad", "The fleet has no backends"];
  if (held && !backends.some(backend => backend.up)) {
    return ["warn", `The fleet is paused; ${count(waitingInAll(status), "request")} waiting`];
  }
  if (!backends.some(backend => backend.up)) return ["bad", "No backend takes requests"];
  if (lately.failed && !lately.served) return ["bad", "Every request is failing"];
  const failing = `${percent(share("failed"))} of requests are failing`;
  if (share("failed") >= SERIOUS_SHARE) return ["bad", failing];
  if (unserved.length) return ["bad", `No backend serves ${count(unserved.length, "model")}`];
  if (lately.failed) return ["warn", failing];
  if (dominates(lately, "refused")) return ["warn", `${percent(share("refused"))} of requests are refused`];
  if (dominates(lately, "left")) return ["warn", `${percent(share("left"))} of clients give up`];

  const [tone, activity] = activityOf(status);
  if (troubled) return ["warn", `${activity}; ${count(troubled, "backend")} in trouble`];
  if (held) return ["warn", `${activity}; ${count(held, "backend")} paused`];
  if (longWaits(status).length) return ["warn", `${activity}; ${count(waitingInAll(status), "request")} waiting`];
  return [tone, activity];
}

function activityOf({ backends, outcomes, history }) {
  // What the minute holds beyond its older steps was served just now.
  const served = outcomes.minute.served - sum(outcomes.history.slice(-12, -3).map(step => step[0]));
  if (served || history.slice(-3).some(step => step[4])) return ["good", "Clients are being served"];
  const open = sum(backends.map(backend => backend.inflight));
  return ["idle", open ? `${count(open, "request")} open, none answered lately` : "No traffic"];
}

const isHeld = backend => backend.on_hold && backend.condition.tone !== "bad";
const longWaits = ({ queue }) => queue.lanes.filter(lane => lane.longest_wait >= LONG_WAIT_SECONDS);

function unservedModels({ backends }) {
  const modelsOf = those => new Set(those.flatMap(backend => backend.models ?? []));
  const served = modelsOf(backends.filter(backend => backend.up || isHeld(backend)));
  return [...modelsOf(backends)].filter(model => !served.has(model));
}

function unservedFindings(status) {
  const models = unservedModels(status);
  return models.length ? [["bad", `No backend serves ${some(models)}.`]] : [];
}

function errorFindings({ outcomes: { errors, lately }, time }) {
  const matters = ({ ending, time: last }) => ending === "failed"
    ? lately.failed || time - last < LATELY_SECONDS : dominates(lately, ending);
  return errors.filter(matters).slice(0, MAX_OF_A_KIND).map(error => [
    error.ending === "failed" ? "bad" : "warn",
    `${count(error.count, "request")} in the last minute: ${meaningOf(error)}.`,
    ` ${whereOf(error)}`,
  ]);
}

function backendFindings({ backends }) {
  const alike = Map.groupBy(backends.filter(isInTrouble), b => `${b.condition.label} ${b.cause}`);
  return [...alike.values()].sort((a, b) => b.length - a.length).slice(0, MAX_OF_A_KIND).map(those => {
    const [{ name, cause, condition: { tone, label, reason } }] = those;
    if (those.length === 1) return [tone, `${name} is ${label}`, ` (${reason}).`];
    const names = some(those.map(backend => backend.name));
    return [tone, `${number(those.length)} backends are ${label}`, `${cause && ` (${cause})`}: ${names}.`];
  });
}

function splitFindings({ splits }) {
  const faults = tally(Object.fromEntries(SPLIT_FAULTS.map(fault => [fault, splits?.[fault]])));
  return faults ? [["warn", "Splits failed in the last minute", `, and decoders stepped in: ${faults}.`]] : [];
}

function limitFindings({ tenants }) {
  const limited = tenants.filter(each => each.limited), refused = sum(limited.map(each => each.limited));
  return limited.length ? [["warn", `At a limit: ${some(limited.map(each => each.tenant))}`,
    `. ${count(refused, "request")} refused in the last minute.`]] : [];
}

function waitFindings(status) {
  return [...Map.groupBy(longWaits(status), lane => lane.model)].slice(0, MAX_OF_A_KIND)
    .map(([model, lanes]) => {
      const longest = duration(Math.max(...lanes.map(lane => lane.longest_wait)));
      return ["warn", `Requests${model ? ` for ${model}` : ""} have waited up to ${longest}`,
        `: ${lanes[0].why}.`];
    });
}

// The top line: what clients are getting now, those with open requests included.

import { unservedTargets } from "./aliases.js";
import { isInTrouble, isPaused } from "./condition.js";
import { dominates, servedIn } from "./errors.js";
import { longWaits, renderFindings, unservedModels } from "./findings.js";
import { count, duration, number, percent, sum } from "./format.js";
import { waitingInAll } from "./queue.js";

const SERIOUS_SHARE = 0.05; // As in the alert on server errors.

/** Returns the top line as [tone, text], and lists the findings behind it. */
export function renderVerdict(status) {
  renderFindings(status);
  return ofTheFleet(status) ?? ofRequests(status) ?? ofService(status);
}

const openInAll = status =>
  sum(status.backends.map(backend => backend.inflight)) + waitingInAll(status) - status.queue.in_load;

/** States in which no request can be expected to go well. */
function ofTheFleet(status) {
  const { backends, open } = status, up = backends.filter(backend => backend.up);
  const waiting = waitingInAll(status);
  if (status.drain_seconds_left !== null) {
    return ["warn", `The proxy is shutting down; ${count(openInAll(status), "request")} still open`];
  }
  if (!backends.length) return ["bad", "The fleet has no backends"];
  if (!up.length && backends.some(isPaused)) {
    return ["warn", `The fleet is paused; ${count(waiting, "request")} waiting`];
  }
  const unanswered = open.awaiting_first_token + waiting;
  const forFirstToken = `${count(unanswered, "request")} waiting for a first token`;
  if (!up.length) return ["bad", `No backend takes requests${unanswered ? `; ${forFirstToken}` : ""}`];
  if (up.every(backend => backend.refuses_key) && !servedIn(status.outcomes.lately)) {
    return ["bad", "Every backend refuses the proxy's key, LBPROXY_BACKEND_API_KEY"];
  }
  if (open.is_hanging) {
    const stopped = openInAll(status) - unanswered;
    return ["bad", `No token for ${duration(open.quiet_seconds)}; ${forFirstToken}` +
      (stopped > 0 ? `, ${number(stopped)} stopped in mid-answer` : "")];
  }
  return null;
}

function ofRequests(status) {
  const { lately } = status.outcomes, served = servedIn(lately);
  // Refusals and clients that left count for neither side, or a flood of 429s would hide failures.
  const failed = lately.failed / (lately.failed + served);
  const failing = `${percent(failed)} of requests are failing`;
  const share = ending => percent(lately[ending] / sum(Object.values(lately)));
  const unserved = unservedModels(status);
  if (failed === 1) return ["bad", "Every request is failing"];
  if (failed >= SERIOUS_SHARE) return ["bad", failing];
  if (unserved.length) return ["bad", `No backend serves ${count(unserved.length, "model")}`];
  if (lately.failed) return ["warn", failing];
  if (dominates(lately, "refused")) return ["warn", `${share("refused")} of requests are refused`];
  if (dominates(lately, "left")) return ["warn", `${share("left")} of clients give up`];
  return null;
}

/** Nothing fails, but something may deserve a look. */
function ofService(status) {
  const { backends } = status, [tone, activity] = activityOf(status);
  const paused = backends.filter(isPaused).length, troubled = backends.filter(isInTrouble).length - paused;
  const [concern] = [
    troubled > 0 && `${count(troubled, "backend")} in trouble`,
    unservedTargets(status).length > 0 && "an alias's target has no backend",
    backends.some(backend => backend.thrashing) && "the caches are thrashing",
    paused > 0 && `${count(paused, "backend")} paused`,
    longWaits(status).length > 0 && `${count(waitingInAll(status), "request")} waiting`,
    Object.keys(status.reload_failed).length > 0 && "a settings file is bad",
  ].filter(Boolean);
  return concern ? ["warn", `${activity}; ${concern}`] : [tone, activity];
}

function activityOf({ backends, outcomes, history, open }) {
  const inflight = count(sum(backends.map(backend => backend.inflight)), "request");
  if (open.quiet_seconds) return ["warn", `${inflight} open, none answered for ${duration(open.quiet_seconds)}`];
  // The minute's count, less its steps from before the last three.
  const served = outcomes.minute.served - sum(outcomes.history.slice(-12, -3).map(step => step[0]));
  const hasBegunStreams = history.slice(-3).some(step => step[4]);
  if (served || hasBegunStreams || outcomes.lately.streaming) return ["good", "Clients are being served"];
  return ["idle", backends.some(each => each.inflight) ? `${inflight} open, none answered lately` : "No traffic"];
}

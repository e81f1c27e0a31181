// Errors by cause, and recent events.

import { $, el, fill, heading, panel, small, table, toned } from "./dom.js";
import { clock, duration, lookUp, number, some, tally } from "./format.js";

const MEANINGS = {
  aborted: "an admin aborted the request",
  backend_error: "a backend answered with an error",
  backend_key_refused: "a backend refused the proxy's key, LBPROXY_BACKEND_API_KEY",
  backend_lost: "the connection to a backend was lost",
  backend_refused: "a backend refused the request",
  backend_stalled: "a backend stopped producing tokens",
  body_timeout: "the body came too slowly",
  body_too_large: "the body was too large",
  buffer_full: "the proxy's buffer was full",
  client_left: "the client left",
  internal_error: "the proxy failed; see its log",
  invalid_api_key: "the API key was missing or wrong",
  model_not_found: "the fleet has no such model",
  model_required: "the request named no model",
  no_backend: "no backend could take the request",
  no_descriptors: "the proxy was out of file descriptors",
  not_found: "there is no such route",
  own_transfer: "the caller sent kv_transfer_params",
  queue_full: "the queue was full",
  queue_timeout: "the wait in the queue ran out",
  rate_limit_exceeded: "the tenant was at a limit",
  request_timeout: "the request timeout ran out",
  shared_cache: "this route needs servers with --no-enable-prefix-caching, to keep tenants apart",
  shutting_down: "the proxy was shutting down",
  target_not_found: "no backend serves the alias's target",
  worker_died: "a worker of the proxy died",
};
const ENDING_TONES = { failed: "bad", refused: "warn", left: "idle", aborted: "idle" };
const LEVEL_TONES = { warning: "warn", error: "bad", critical: "bad" };
const FEW_REQUESTS = 3;

/** Requests that ended well lately, and streams that flow now. */
export const servedIn = lately => lately.served + lately.streaming;
export const dominates = (lately, ending) => lately[ending] >= Math.max(FEW_REQUESTS, servedIn(lately));
export const saidBy = ({ message }) => message ? `The backend said: “${message}”` : "";

export function meaningOf({ code, status }) {
  const meaning = lookUp(MEANINGS, code) ?? code.replaceAll("_", " ");
  if (status < 400) return `${meaning}, in mid-answer`;
  return status === 499 ? `${meaning} before an answer` : `${meaning} (${status})`;
}

const names = ({ most, count }) => some(most.map(([name]) => name), 2, count);

export const whereOf = error => ["backend", "model", "tenant"]
  .map(kind => [kind[0].toUpperCase() + kind.slice(1), error[`${kind}s`]])
  .filter(([, those]) => those.count)
  .map(([kind, those]) => `${kind}${those.count > 1 ? "s" : ""} ${names(those)}.`).join(" ");

function shares({ most, count }) {
  return count > 0 && el("div", {},
    ...most.map(([name, n]) => el("div", {}, name, count > 1 && toned("idle", ` ×${number(n)}`))),
    count > most.length && small(`and ${number(count - most.length)} more`));
}

export function renderErrors({ outcomes: { errors, retries, resumes, lately }, time }) {
  // Somebody is always pressing Stop.
  const isRoutine = errors.every(error => error.ending === "left") && !dominates(lately, "left");
  const moves = [["Retried after", retries], ["Cut answers", resumes]]
    .filter(([, counts]) => tally(counts)).map(([name, counts]) => `${name}: ${tally(counts)}.`);
  panel("#errors", !isRoutine || moves.length, () => [
    heading("Errors by cause", errors.length ? "In the last minute." : "No client saw one in the last minute."),
    errors.length > 0 && table(["Cause", "Requests", "Latest", "Last backend tried", "Model", "Tenant"],
      errors.map(error => [
        el("div", {}, toned(`dot ${ENDING_TONES[error.ending]}`, meaningOf(error)), small(error.code),
          error.message && small(saidBy(error))),
        toned("figure", number(error.count)),
        toned("figure", time - error.time < 1 ? "now" : `${duration(Math.round(time - error.time))} ago`),
        ...[error.backends, error.models, error.tenants].map(shares),
      ])),
    moves.length > 0 && el("p", {}, moves.join(" ")),
  ]);
}

export function renderEvents({ events }) {
  fill($("#events"), ...events.map(({ time, level, message, count }) => {
    const date = new Date(time * 1000), isToday = date.toDateString() === new Date().toDateString();
    return el("li", {},
      el("time", {}, isToday ? clock(date) : date.toLocaleDateString("en-CA")),
      toned(LEVEL_TONES[level], message, count > 1 && toned("idle", ` ×${number(count)}`)));
  }), !events.length && el("li", { class: "idle" }, "Nothing has happened yet."));
}

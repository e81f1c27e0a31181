// A backend's condition in words: all that is true of it, the worst first.

import { count, duration, sum, tally } from "./format.js";

export const TONES = ["good", "idle", "warn", "bad"];

function health(backend) {
  const { state, cause, standing, failing, faults, leaving, on_hold, lacks_engine } = backend;
  const failures = Object.keys(faults).length ? `failed attempts: ${tally(faults)}` : "";
  const because = (...reasons) => reasons.filter(Boolean).join("; ");
  if (lacks_engine) return ["missing", "bad", "its server has no such rank; check ?ranks="];
  if (on_hold && ["up", "paused", "asleep"].includes(state)) {
    return [state === "asleep" ? state : "paused", "warn", "an admin asked for it, through /admin/fleet"];
  }
  if (state === "starting") return [state, "idle", "its first probe has not ended"];
  if (backend.refuses_key && ["up", "trial", "ejected"].includes(state)) {
    return ["refusing the key", "bad", "it does not accept LBPROXY_BACKEND_API_KEY"];
  }
  if (backend.hanging_seconds && ["up", "trial"].includes(state)) {
    const silence = `no token for ${duration(backend.hanging_seconds)}`;
    return ["hanging", "bad", `${silence}, with ${count(backend.inflight, "request")} open`];
  }
  if (state === "trial") return [state, "warn", because("it gets one request at a time", failures)];
  if (state === "paused" || state === "asleep") return [state, "warn", cause];
  if (state !== "up") return [state, "bad", because(cause, failures)];
  if (standing === "reserve") {
    return ["set aside", "bad", because("it is used only as a last resort", failures)];
  }
  if (failing) return ["failing", sum(Object.values(faults)) > 1 ? "bad" : "warn", failures];
  return leaving ? ["leaving", "idle", "its source no longer lists it"] : [state, "good", failures];
}

export function conditionOf(backend) {
  const [label, tone, reason] = health(backend);
  if (!backend.drained) return { label, tone, reason };
  const { inflight, leases } = backend, drain = inflight || leases ? "draining" : "drained";
  if (label !== "up") return { label: `${label}, ${drain}`, tone, reason };
  const open = inflight ? `${count(inflight, "request")} to finish`
    : leases ? `${count(leases, "lease")} to end` : "";
  return { label: drain, tone: "idle", reason: open };
}

export const isInTrouble = backend => ["warn", "bad"].includes(backend.condition.tone);
export const isServing = backend => backend.up && backend.condition.tone !== "bad";
export const isPaused = backend => backend.on_hold && backend.condition.tone !== "bad";

// Who waits, for how long, and why.

import { andMore, heading, panel, table, toned } from "./dom.js";
import { duration, number } from "./format.js";

const waitingIn = lane => lane.depth + lane.cache_waiting;

/** Requests that wait in the proxy, for a backend or for room in a cache. */
export const waitingInAll = ({ queue }) => queue.depth + queue.cache_waiting;

export function renderQueue({ queue: { limit, lanes, more_lanes } }) {
  panel("#lanes", lanes.length, () => [
    heading("Waiting", `Up to ${number(limit)} requests may wait.`),
    table(["Tenant", "Model", "Requests", "Longest wait", "Typed turns", "Priority", "Why"], lanes.map(lane => [
      lane.tenant, lane.model ?? "any",
      toned("figure", number(waitingIn(lane))), toned("figure", duration(lane.longest_wait)),
      toned("figure", lane.typed ? `${number(lane.typed)}, up to ${duration(lane.longest_typed_wait)}` : "0"),
      toned("figure", [...new Set(lane.priorities)].join(" to ")), lane.why,
    ])),
    andMore(more_lanes),
  ]);
}

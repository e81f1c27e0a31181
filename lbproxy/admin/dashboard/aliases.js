// Aliases against their shares.

import { bar } from "./charts.js";
import { el, heading, panel, row, small, table, toned } from "./dom.js";
import { duration, number, percent, sum } from "./format.js";

/** The targets that are meant to get requests, and that no backend in use serves. */
export function unservedTargets({ aliases, backends }) {
  const inUse = backends.filter(backend => backend.up || backend.on_hold);
  if (inUse.some(backend => backend.models === null)) return []; // That one may serve any.
  const served = new Set(inUse.flatMap(backend => backend.models));
  return aliases.flatMap(({ alias, targets }) => targets
    .filter(({ model, share }) => share > 0 && !served.has(model))
    .map(target => ({ alias, ...target })));
}

export function renderAliases(status) {
  const unserved = new Set(unservedTargets(status).map(target => target.model));
  const rows = status.aliases.flatMap(({ alias, targets }) => targets.map(target => {
    const { model, share, requests, served, failed, streams, ttft_ms } = target;
    const total = sum(targets.map(each => each.requests));
    return [
      el("div", {}, `${alias} → ${model}`, unserved.has(model) && small(toned("dot bad", "no backend"))),
      el("div", {},
        row(toned("figure", total ? percent(requests / total) : "–"), bar(requests / (total || 1), { mark: share })),
        small(`${number(requests)} of ${number(total)}; meant for ${number(100 * share, 2)}%`)),
      toned(failed ? "figure bad" : "figure", served + failed ? percent(failed / (served + failed)) : "–"),
      toned("figure", streams ? duration(ttft_ms / streams / 1000) : "–"),
    ];
  }));
  panel("#aliases", rows.length, () => [
    heading("Aliases", "In the last minute."),
    table(["Alias and target", "Share of requests", "Failed", "Mean TTFT"], rows),
  ]);
}

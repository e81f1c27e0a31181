// Tenants against their limits, and aliases against their shares.

import { bar } from "./charts.js";
import { el, heading, panel, row, small, table, toned } from "./dom.js";
import { compact, duration, number, percent, sum } from "./format.js";

const NEARLY_SPENT = 0.9;

function allowance(used, terms) {
  if (!terms) return el("div", {}, toned("figure", compact(used)), small("no limit"));
  const spent = 1 - terms.remaining / terms.limit;
  return el("div", {},
    row(toned("figure", compact(used)), bar(spent, { tone: spent > NEARLY_SPENT ? "warn" : "" })),
    small(`${compact(terms.remaining)} left of ${compact(terms.limit)} a minute`));
}

export function renderTenants({ tenants }) {
  panel("#tenants", tenants.length, () => [
    heading("Tenants", "In the last minute. A bar is the allowance that is spent."),
    table(["Tenant", "Requests", "Tokens", "Refused at a limit"], tenants.map(each => [
      each.tenant,
      ...["requests", "tokens"].map(kind => allowance(each[kind], each.limits[kind])),
      toned(each.limited ? "figure warn" : "figure", number(each.limited)),
    ])),
  ]);
}

export function renderAliases({ aliases }) {
  const rows = aliases.flatMap(({ alias, targets }) => targets.map(target => {
    const { model, share, requests, served, failed, streams, ttft_ms } = target, ended = served + failed;
    const total = sum(targets.map(each => each.requests));
    return [
      `${alias} → ${model}`,
      el("div", {},
        row(toned("figure", total ? percent(requests / total) : "–"), bar(requests / (total || 1), { mark: share })),
        small(`${number(requests)} of ${number(total)}; meant for ${number(100 * share, 2)}%`)),
      toned(failed ? "figure bad" : "figure", ended ? percent(failed / ended) : "–"),
      toned("figure", streams ? duration(ttft_ms / streams / 1000) : "–"),
    ];
  }));
  panel("#aliases", rows.length, () => [
    heading("Aliases", "In the last minute."),
    table(["Alias and target", "Share of requests", "Failed", "Mean TTFT"], rows),
  ]);
}

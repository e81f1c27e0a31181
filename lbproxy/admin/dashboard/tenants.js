// Tenants against their limits.

import { bar } from "./charts.js";
import { andMore, el, heading, panel, row, small, table, toned } from "./dom.js";
import { compact, number } from "./format.js";

const NEARLY_SPENT = 0.9;

function allowance(used, bucket) {
  if (!bucket) return el("div", {}, toned("figure", compact(used)), small("no limit"));
  const spent = 1 - bucket.remaining / bucket.limit;
  return el("div", {},
    row(toned("figure", number(used)), bar(spent, { tone: spent > NEARLY_SPENT ? "warn" : "" })),
    small(`${number(bucket.remaining)} left of ${number(bucket.limit)} a minute`));
}

export function renderTenants({ tenants, more_tenants }) {
  panel("#tenants", tenants.length, () => [
    heading("Tenants", "In the last minute. A bar is the allowance that is spent."),
    table(["Tenant", "Requests", "Tokens", "Refused at a limit"], tenants.map(each => [
      each.tenant,
      ...["requests", "tokens"].map(kind => allowance(each[kind], each.limits[kind])),
      toned(each.limited ? "figure warn" : "figure", number(each.limited)),
    ])),
    andMore(more_tenants),
  ]);
}

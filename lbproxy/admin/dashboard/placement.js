// The ring, and why requests went where they did.

import { bar } from "./charts.js";
import { $, el, fill, heading, row, small, toned } from "./dom.js";
import { count, lookUp, number, percent, ranked, sum } from "./format.js";

const MAX_MEMBERS_WITH_SHARE = 12; // The sample of keys is too coarse for more.
const REASONS = {
  cache: "had the prompt's prefix",
  ring: "owned the prefix on the ring",
  overflow: "came after an owner at its bound",
  load: "had less to do",
  room: "had room in its cache",
  prefill: "was a split prompt's first leg",
  stored: "had the stored response",
  turn: "was next in turn",
  random: "won a draw weighted by score",
};
let latest = null, pointed = null;

export function pointAt(name) {
  pointed = name;
  renderRing(latest);
}

export function renderRing(status) {
  const { ring, backends } = latest = status, arcs = new Map(backends.map(b => [b.name, []]));
  const point = i => [Math.sin, angle => -Math.cos(angle)].map(f => 86 * f(2 * Math.PI * i / ring.length));
  ring.forEach((name, i) => arcs.get(name)?.push(`M${point(i)}L${point(i + 1)}`));
  const owners = backends.filter(backend => arcs.get(backend.name).length);
  const share = backends.length <= MAX_MEMBERS_WITH_SHARE && arcs.get(pointed)?.length / ring.length;
  fill($("#ring"),
    ...owners.map(({ name, colour, up }) => el("path", {
      d: arcs.get(name).join(""), stroke: colour, opacity: (pointed ? name === pointed : up) ? 1 : 0.12,
    }, el("title", {}, name))),
    el("text", { style: "font-size:28px;fill:var(--text)" },
      share ? `≈${percent(share)}` : number(backends.filter(backend => backend.role !== "prefill").length)),
    el("text", { y: 20 }, share ? "of the keys" : "on the ring"));
}

export function shareBars(counts, meanings, faults = []) {
  const total = sum(Object.values(counts));
  return ranked(counts).map(([name, n]) => el("div", {},
    row(toned("figure", name), small(lookUp(meanings, name)), toned("figure end", percent(n / total))),
    row(bar(n / total, { tone: faults.includes(name) ? "bad" : "" }))));
}

export function renderReasons({ reasons, strategy }) {
  fill($("#reasons"), heading("Why requests went where they did"), ...shareBars(reasons, REASONS),
    small(`${count(sum(Object.values(reasons)), "placement")} in the last five minutes, by ${strategy}`));
}

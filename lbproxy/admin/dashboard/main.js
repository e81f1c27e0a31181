// Polls the status, hands it to each panel, and says how old it is.

import { renderAliases } from "./aliases.js";
import { api } from "./api.js";
import { PAGE_ROWS, renderBackends } from "./backends.js";
import { renderCaches } from "./caches.js";
import { conditionOf } from "./condition.js";
import { renderDemo } from "./demo.js";
import { $, fill, toned } from "./dom.js";
import { renderErrors, renderEvents } from "./errors.js";
import { renderExplain } from "./explain.js";
import { clock, duration } from "./format.js";
import { renderReasons, renderRing } from "./placement.js";
import { renderPrefill } from "./prefill.js";
import { renderQueue } from "./queue.js";
import { renderSplits } from "./splits.js";
import { keepingRowInPlace } from "./steady.js";
import { renderTenants } from "./tenants.js";
import { renderTiles } from "./tiles.js";
import { renderVerdict } from "./verdict.js";

const PANELS = [
  renderDemo, renderTiles, renderErrors, renderQueue, renderCaches, renderEvents, renderPrefill,
  renderBackends, renderSplits, renderTenants, renderAliases, renderRing, renderReasons, renderExplain,
];
const LATE_MS = 3000; // Past its interval, after which the figures count as stale.
// No red and no green: those mean states.
const COLOURS = ["#3f74d9", "#efb34a", "#4fc1c9", "#a37be0", "#e88bbd", "#8593a8", "#a3744c", "#a9ccf5"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

const view = { headline: ["idle", "Loading"], updated: null, fault: null, interval: 1000 };
const colours = new Map();
let latestCall = 0, nextPoll;

function render(status) {
  status.backends.sort((a, b) => byName(a.name, b.name));
  for (const backend of status.backends) {
    if (!colours.has(backend.name)) colours.set(backend.name, COLOURS[colours.size % COLOURS.length]);
    Object.assign(backend, { colour: colours.get(backend.name), condition: conditionOf(backend) });
  }
  $("main").hidden = false;
  view.headline = renderVerdict(status);
  for (const renderPanel of PANELS) renderPanel(status);
  const size = status.backends.length;
  view.interval = size > 100 ? 5000 : size > PAGE_ROWS ? 2000 : 1000;
  view.updated = new Date();
  view.wasShuttingDown = status.drain_seconds_left !== null;
  renderHeader();
}

function renderHeader() {
  const { updated, fault } = view, age = updated && Date.now() - updated;
  const isStale = Boolean(fault) || age > view.interval + LATE_MS;
  const why = $("#ask-key").open ? "it needs the admin key"
    : fault && view.wasShuttingDown ? "the proxy has shut down"
    : fault?.message ?? "the proxy does not answer";
  const [tone, text] = isStale ? ["bad", `Not updating: ${why}`] : view.headline;
  $("header").className = tone;
  fill($("#headline"), toned("dot", text));
  document.title = tone === "bad" || tone === "warn" ? `${text} · lbproxy` : "lbproxy";
  fill($("#updated"), updated && `Updated ${clock(updated)}`,
    updated && isStale && `, ${duration(Math.max(1, Math.round(age / 1000)))} ago`);
  $("#unlock").hidden = !fault?.locked;
  $("main").classList.toggle("stale", isStale);
}

async function refresh() {
  const call = ++latestCall;
  clearTimeout(nextPoll);
  try {
    const status = await api("status");
    if (call !== latestCall) return; // An older answer must not undo a change on screen.
    view.fault = null;
    keepingRowInPlace(() => render(status));
  } catch (error) {
    if (call !== latestCall) return;
    view.fault = error;
    renderHeader();
  }
  if (!view.fault?.locked && !document.hidden) nextPoll = setTimeout(refresh, view.interval);
}

$("#unlock").onclick = refresh;
document.addEventListener("change-made", refresh);
document.onvisibilitychange = () => {
  document.title = "lbproxy"; // A hidden tab does not poll, so its verdict would go stale.
  if (!document.hidden && !view.fault?.locked) refresh();
};
setInterval(() => document.hidden || renderHeader(), 500);
renderHeader();
refresh();

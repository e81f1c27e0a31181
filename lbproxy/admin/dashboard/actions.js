// Buttons that change something: each acts once, and says what it did.

import { api } from "./api.js";
import { conditionOf } from "./condition.js";
import { $, el, showDialog, toast } from "./dom.js";
import { count, some, sum } from "./format.js";
import { roleOf } from "./splits.js";

const SETTLE_MS = 500; // Longer than a double click.
let busy = false;

/** `act` resolves to what to tell the user. The document hears "change-made" afterwards. */
export function actionButton(label, attributes, act) {
  async function onclick(event) {
    // By a double click's second half, the button may already do the opposite.
    if (busy || event.detail > 1) return;
    const settled = new Promise(end => setTimeout(end, SETTLE_MS));
    setBusy(true);
    try {
      const done = await act();
      if (done) toast(done);
    } catch (error) {
      if (error.unanswered) toast(`${label} may or may not have happened: ${error.message}.`, "warn");
      else toast(`${label} was not done: ${error.message.replace(/\.?$/, ".")}`, "bad");
    }
    await settled;
    setBusy(false);
    document.dispatchEvent(new Event("change-made"));
  }
  return el("button", { ...attributes, "aria-disabled": busy, onclick }, label);
}

/** All of them ignore clicks meanwhile, so all must show it. */
function setBusy(value) {
  busy = value;
  for (const button of document.querySelectorAll("button[aria-disabled]")) button.ariaDisabled = value;
}

export function drainButton(backend, backends) {
  const label = backend.drained ? "Undrain" : "Drain", { url } = backend;
  return actionButton(label, { "aria-label": `${label} ${backend.name}` }, async () => {
    const ranks = backends.filter(each => each.url === url);
    if (!backend.drained && !await mayDrain(url, ranks)) return null;
    const { members } = await api(label.toLowerCase(), JSON.stringify({ backend: url }));
    const name = url + (ranks.length > 1 ? `, all ${ranks.length} ranks` : "");
    return backend.drained ? undrained(name, members) : drained(name, members);
  });
}

function drained(name, members) {
  const open = sum(members.map(member => member.inflight));
  return open ? `Draining ${name}: ${count(open, "request")} to finish.` : `Drained ${name}.`;
}

function undrained(name, members) {
  return members.some(member => member.up) ? `Undrained ${name}.`
    : `Undrained ${name}, but it takes no requests: it is ${conditionOf(members[0]).label}.`;
}

async function mayDrain(url, ranks) {
  // Afresh: the table may be seconds old, and its neighbour drained since. If this fails, no drain
  // has been asked for.
  const { backends } = await api("status").catch(error => { throw Error(error.message); });
  const others = backends.filter(backend => backend.up && backend.url !== url);
  const covered = new Set(others.flatMap(backend => backend.models ?? []));
  const serving = ranks.filter(rank => rank.up);
  const orphans = [...new Set(serving.flatMap(rank => rank.models ?? []))].filter(m => !covered.has(m));
  const role = roleOf(ranks[0]), isLastOfRole = others.length && !others.some(b => roleOf(b) === role);
  const consequences = [
    serving.length > 0 && isLastOfRole && `It is the last ${role} backend, so no prompt will be split.`,
    ranks.length > 1 && `That drains all ${ranks.length} ranks of this server.`,
    serving.length > 0 && !others.length ? "It is the last backend, so no request will be served."
      : orphans.length > 0 && `It is the last backend for ${some(orphans)}.`,
  ].filter(Boolean);
  if (!consequences.length) return true;
  $("#question").textContent = `Drain ${url}?`;
  $("#consequence").textContent = consequences.join(" ");
  return showDialog($("#confirm"));
}

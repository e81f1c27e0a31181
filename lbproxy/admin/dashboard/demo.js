// The controls of `lbproxy demo`. Only its status has a `demo`, and only it has their route.

import { actionButton } from "./actions.js";
import { api } from "./api.js";
import { el, panel, row, small, stack, toned } from "./dom.js";
import { count, number } from "./format.js";

const control = (label, attributes, change, done) => actionButton(label, attributes,
  () => api("demo", JSON.stringify(change)).then(() => done));

/** Always both, so that neither the pointer nor the focus ends up on Drain. */
export function demoButtons({ url }, { demo }) {
  const condition = demo?.backends[url];
  const toggle = (harmed, harm, done, cure) => {
    const [label, to, told] = condition === harmed ? [cure, "running", "Brought back"] : [harm, harmed, done];
    const disabled = condition === "killed" && harmed === "frozen" ? "" : null;
    return control(label, { "aria-label": `${label} ${url}`, disabled }, { backends: { [url]: to } }, `${told} ${url}.`);
  };
  return condition
    ? [toggle("killed", "Kill", "Killed", "Restart"), toggle("frozen", "Freeze", "Froze", "Thaw")] : [];
}

export function renderDemo({ demo }) {
  panel("#demo", demo, () => [el("div", { class: "columns" }, breaking(demo), crowding(demo), spoiling(demo))]);
}

function breaking({ answers: { whole, broken } }) {
  return stack(el("h2", {}, "Demo: break a backend"),
    small("The backends are simulated. Kill or freeze one in the table below, in mid-answer."),
    el("p", {}, "The demo's clients check every word: ", toned("good", `${count(whole, "answer")} whole`),
      ", ", toned(broken ? "bad" : "", `${number(broken)} broken`), "."));
}

function spoiling({ clock }) {
  return stack(el("h2", {}, "Demo: spoil the prompts"),
    small("Put the time at the top of the agents' system text, then see where prefill goes."),
    row("Clock", ...onAndOff("Clock", clock)));
}

const onAndOff = (name, state) => [["On", true], ["Off", false]].map(([label, to]) =>
  control(label, { "aria-label": `${name} ${label}`, "aria-pressed": to === state }, { [name.toLowerCase()]: to }));

function crowding({ agents, agent_choices, admission, tokens_per_second }) {
  return stack(el("h2", {}, "Demo: outgrow the caches"),
    small("Add agents until the working set passes the caches, then compare admission on and off."),
    row("Agents", ...agent_choices.map(n =>
      control(String(n), { "aria-label": `${n} agents`, "aria-pressed": n === agents }, { agents: n }))),
    row(...(admission === null ? [] : ["Admission", ...onAndOff("Admission", admission)]),
      el("b", { class: "figure" }, `${number(tokens_per_second)} tokens/s`)));
}

// Keeps the backend's row that is under the pointer or the focus from moving, whatever changes.

import { $ } from "./dom.js";

const rows = $("#backends");

export const rowsAreInUse = () =>
  rows.matches(":hover, :focus-within") || $("dialog[open]") !== null;

/** Render, then make up for all that grew or shrank above that row. */
export function holdingStill(render) {
  const held = rows.querySelector("tr:hover") ?? rows.querySelector("tr:focus-within");
  const control = held?.lastChild, top = () => control.getBoundingClientRect().top;
  const before = control && top();
  $("#fleet").style.marginTop = "";
  render();
  const inView = control?.isConnected && before > 0 && before < innerHeight;
  document.body.style.minHeight = inView ? `${top() + scrollY - before + innerHeight}px` : "";
  if (!inView) return;
  scrollBy(0, top() - before);
  if (before - top() >= 1) $("#fleet").style.marginTop = `${before - top()}px`; // No scroll was left.
}

// A clicked button keeps the focus, which would hold the rows long after the pointer has gone.
rows.onpointerleave = () => rows.querySelector(":focus:not(:focus-visible)")?.blur();

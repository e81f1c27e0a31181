// Keeps the rows of backends from moving while somebody may be about to press one's button.

import { $ } from "./dom.js";

const AFTER_TOUCH_MS = 5000; // A finger that has scrolled the table may come down again.
const rows = $("#backends"), touchScreen = matchMedia("(any-pointer: coarse)");
let touched = { row: null, until: 0 };

const touchedRow = () => Date.now() < touched.until && touched.row?.isConnected ? touched.row : null;

/** A finger gives no warning, as a pointer does, so on a touch screen every row in view counts. */
function rowInViewOfTouch() {
  if (!touchScreen.matches) return null;
  const distance = row => Math.abs(row.lastChild.getBoundingClientRect().top - innerHeight / 2);
  const inView = [...rows.children].filter(row => distance(row) < innerHeight / 2);
  return inView.sort((a, b) => distance(a) - distance(b))[0];
}

const rowInUse = () => touchedRow() ?? rows.querySelector("tr:hover") ??
  rows.querySelector("tr:focus-within") ?? rowInViewOfTouch();

/** While they are, they keep their order. */
export const rowsAreInUse = () => Boolean(rowInUse() ?? $("dialog[open]"));

/** Render, then scroll by as much as the page grew or shrank above the row in use. */
export function keepingRowInPlace(render) {
  const control = rowInUse()?.lastChild, top = () => control.getBoundingClientRect().top;
  const before = control && top();
  $("#fleet").style.marginTop = "";
  render();
  const inView = control?.isConnected && before > 0 && before < innerHeight;
  document.body.style.minHeight = inView ? `${top() + scrollY - before + innerHeight}px` : "";
  if (!inView || Math.abs(top() - before) < 0.5) return; // Any scroll would stop a finger's fling.
  scrollBy(0, top() - before);
  if (before - top() >= 1) $("#fleet").style.marginTop = `${before - top()}px`; // No scroll was left.
}

// Touch events go on while the page scrolls, where pointer events are cancelled.
for (const type of ["touchstart", "touchmove", "touchend"]) {
  rows.addEventListener(type, event => {
    touched = { row: event.target.closest("tr"), until: Date.now() + AFTER_TOUCH_MS };
  }, { passive: true });
}
// A clicked button keeps the focus, which would freeze the rows long after the pointer has gone.
rows.onpointerleave = () => rows.querySelector(":focus:not(:focus-visible)")?.blur();

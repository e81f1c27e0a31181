// Numbers and lists, as words.

export const sum = values => values.reduce((total, value) => total + value, 0);
export const number = (value, digits = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: digits });
export const compact = value => value.toLocaleString("en", { notation: "compact" });
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const clock = date => date.toLocaleTimeString("en-GB");

/** Never rounds "some" to none, nor "nearly all" to all. */
export function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return share < 1 && share >= 0.995 ? ">99%" : `${Math.round(share * 100)}%`;
}

export function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  return seconds < 120 ? `${number(seconds, seconds < 10 ? 1 : 0)} s` : `${number(seconds / 60)} min`;
}

/** "a, b and 7 more". `total` counts those that the proxy has already left out. */
export function some(names, shown = 3, total = names.length) {
  const listed = names.slice(0, shown);
  if (total > listed.length) listed.push(`${number(total - listed.length)} more`);
  return listed.length > 1 ? `${listed.slice(0, -1).join(", ")} and ${listed.at(-1)}` : listed.join();
}

/** Counts by cause, the largest first. */
export const ranked = counts =>
  Object.entries(counts).filter(([, n]) => n).sort((a, b) => b[1] - a[1]);
export const tally = counts =>
  ranked(counts).map(([cause, n]) => `${cause.replaceAll("_", " ")}\u00a0×${number(n)}`).join(", ");

/** Looks up a key that users may have chosen, such as "constructor". */
export const lookUp = (meanings, key) => Object.hasOwn(meanings, key) ? meanings[key] : null;

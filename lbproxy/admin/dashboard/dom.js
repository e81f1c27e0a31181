// Every node is made here, and strings only ever become text or attribute values.

export const $ = selector => document.querySelector(selector);

/** Children that are false or null are left out. */
export function el(tag, attributes = {}, ...children) {
  const node = ["svg", "path", "text", "title"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter(child => child !== false && child != null));
  return node;
}

export const row = (...children) => el("div", { class: "row" }, ...children);
export const stack = (...children) => el("div", { class: "stack" }, ...children);
export const small = (...children) => el("small", {}, ...children);
export const toned = (tone, ...children) => el("span", { class: tone }, ...children);
export const heading = (title, note) =>
  el("div", { class: "heading" }, el("h2", {}, title), note && small(note));

export const table = (heads, rows) => el("table", { class: "cards" },
  el("thead", {}, el("tr", {}, ...heads.map(head => el("th", {}, head)))),
  el("tbody", {}, ...rows.map(cells => el("tr", {},
    ...cells.map((cell, i) => el("td", { "data-label": i && heads[i] || null }, cell))))));

/** Change only what differs, so that focus, selected text and a click under way all survive. */
export function fill(parent, ...children) {
  const wanted = [...el("div", {}, ...children).childNodes];
  wanted.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node instanceof Element) update(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, node) {
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  fill(old, ...node.childNodes);
}

/** For under a list that the proxy has cut short. */
export const andMore = more => more > 0 && small(`And ${more.toLocaleString("en")} more.`);

/** A panel that is there only while it has something to show. */
export function panel(selector, shown, content) {
  $(selector).hidden = !shown;
  fill($(selector), ...(shown ? content() : []));
}

/** Resolves to whether the user agreed. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.querySelector(".cancel").onclick = () => dialog.close();
  // The second half of the double click that opened it is no answer.
  dialog.onclick = event => { if (event.detail > 1) event.preventDefault(); };
  dialog.showModal();
  return new Promise(resolve => dialog.onclose = () => resolve(Boolean(dialog.returnValue)));
}

let fading;
export function toast(message, tone = "") {
  Object.assign($("#toast"), { textContent: message, className: tone });
  clearTimeout(fading);
  fading = setTimeout(() => $("#toast").textContent = "", 10_000);
}

// Calls to the admin routes, and the key that they may need.

import { $, showDialog } from "./dom.js";

const TIMEOUT_MS = 10_000;
let asking = null;

function askForKey(afterWrongKey) {
  if (asking) return asking;
  $("#refusal").textContent = afterWrongKey ? "That key is wrong." : "The admin key is required.";
  $("#refusal").className = afterWrongKey ? "bad" : "";
  $("#key").value = "";
  return asking = showDialog($("#ask-key")).then(given => {
    if (given) sessionStorage.lbproxyKey = $("#key").value.trim();
    else delete sessionStorage.lbproxyKey;
    asking = null;
    return given;
  });
}

/** Throws an error that is `locked` if a key is needed and the user gave none. */
export async function api(path, body) {
  for (;;) {
    const key = sessionStorage.lbproxyKey, headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch(path, {
      method: body ? "POST" : "GET", body, headers, signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.ok) return response.json();
    const refusal = await response.json().catch(() => null);
    const message = refusal?.error?.message ?? `Status ${response.status}`;
    // A refusal that names the setting means that no key exists, so asking for one is no use.
    const locked = response.status === 401 && !message.includes("LBPROXY_ADMIN_KEY");
    if (!locked || !await askForKey(Boolean(key))) throw Object.assign(Error(message), { locked });
  }
}

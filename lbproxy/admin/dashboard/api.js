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

const failure = (message, facts) => Object.assign(Error(message), facts);

/** Resolves to the status code and the JSON body, which is null if the body is something else. */
async function exchange(path, body, key) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  try {
    const response = await fetch(path, {
      method: body ? "POST" : "GET", body, headers, signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const isJson = response.headers.get("content-type")?.includes("json");
    return [response.status, isJson ? await response.json() : null];
  } catch (error) {
    const why = error.name === "TimeoutError" ? "does not answer" : "cannot be reached";
    throw failure(`the proxy ${why}`, { unanswered: true });
  }
}

/**
 * Throws an error in plain words. It is `locked` if a key is needed and the user gave none, and
 * `unanswered` if the proxy's own answer did not come, so that the call may yet have had its effect.
 */
export async function api(path, body) {
  for (;;) {
    const key = sessionStorage.lbproxyKey, [status, answer] = await exchange(path, body, key);
    if (status === 200 && answer) return answer;
    const message = answer?.error?.message;
    if (!message) {
      throw failure(`something in front of the proxy answered in its place, with ${status}`,
        { unanswered: true });
    }
    // A refusal that names the setting means that no key exists, so asking for one is no use.
    if (status !== 401 || message.includes("LBPROXY_ADMIN_KEY")) throw failure(message);
    if (!await askForKey(Boolean(key))) throw failure("it needs the admin key", { locked: true });
  }
}

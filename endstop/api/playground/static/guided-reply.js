// Shows one guided reply: its document as it grows, and then what became of it.

import { stream } from "./client.js";
import { element, highlighted, within } from "./dom.js";
import { locateValues } from "./pointers.js";

/** @param {HTMLElement} pane */
export function clearReply(pane) {
  within(pane, "pre").replaceChildren();
  within(pane, ".verdict").replaceChildren();
}

/**
 * Streams a reply into a pane. Returns its text if that is a whole document, or else null.
 * @param {HTMLElement} pane
 * @param {import("./client.js").ApiRequest} request
 * @param {boolean} isJson
 * @param {AbortSignal} signal
 */
export async function showReply(pane, request, isJson, signal) {
  const shown = within(pane, "pre");
  let text = "";
  let numTokens = 0;
  /** @type {any} */
  let ending = {};
  for await (const { choices, usage } of stream(request, signal)) {
    shown.textContent = text += choices[0]?.delta.content ?? "";
    ending = choices[0]?.finish_reason ? choices[0] : ending;
    numTokens = usage?.completion_tokens ?? numTokens;
  }
  const verdict = within(pane, ".verdict");
  if (ending.finish_reason === "length") {
    const harm = isJson ? "This is not valid JSON." : "This need not meet the constraint.";
    verdict.replaceChildren(element("p", { className: "bad" }, `Cut off after ${numTokens} tokens. ${harm}`));
    return null;
  }
  const spans = isJson ? locateValues(text) : new Map([["", { start: 0, end: text.length }]]);
  const closed = /** @type {string[]} */ (ending.closed_at ?? []).flatMap((pointer) => {
    const span = spans.get(pointer);
    return span ? [closedStretch(text, pointer, span, isJson)] : [];
  });
  shown.replaceChildren(...highlighted(text, closed, "closed"));
  const summary = closed.length ? "The marked parts are in closed_at:" : "Every value is the model's own.";
  verdict.replaceChildren(
    element("p", { className: "good" }, `Valid, in ${numTokens} tokens. ${summary}`),
    element("ul", {}, ...closed.map(({ title }) => element("li", {}, title))),
  );
  return text;
}

/**
 * Returns what to mark for a pointer in `closed_at`, with the words that explain it.
 * @param {string} text
 * @param {string} pointer
 * @param {import("./pointers.js").Span} span
 * @param {boolean} isJson
 */
function closedStretch(text, pointer, { start, end }, isJson) {
  if (!isJson) return { start, end, title: "The reply was led to an ending sooner than the model meant, which may change its meaning." };
  const name = pointer || "The document";
  // The members that an array or an object does have are the model's, so only its closing bracket is marked.
  if ("[{".includes(text[start])) return { start: end - 1, end, title: `${name} was closed early. The values in it are the model's own.` };
  return { start, end, title: `${name} was cut short or filled in, to leave room for the rest. Do not trust it.` };
}

// The chat view. The page runs no tools: when the model calls one, the user types its result.

import { ChatReply } from "./chat-reply.js";
import { describe, stream } from "./client.js";
import { offerCopy } from "./copy.js";
import { byId, element, onSubmit } from "./dom.js";
import { EXAMPLE_TOOLS } from "./examples.js";
import { offerModels } from "./server.js";

const log = byId("chat-log", HTMLElement);
const form = byId("chat-form", HTMLFormElement);
const draft = byId("chat-message", HTMLTextAreaElement);
const images = byId("chat-images", HTMLInputElement);
const hasTools = byId("chat-has-tools", HTMLInputElement);
const tools = byId("chat-tools", HTMLTextAreaElement);
const sendButton = byId("chat-send", HTMLButtonElement);
const stopButton = byId("chat-stop", HTMLButtonElement);
const problem = byId("chat-problem", HTMLElement);
const modelChoice = byId("chat-model", HTMLSelectElement);
const chosenModel = offerModels(modelChoice, ["generate"]);

const NEAR_END_PX = 60;

/** @type {any[]} */
let history = [];
let running = new AbortController();

export function setUpChat() {
  tools.value = JSON.stringify(EXAMPLE_TOOLS, null, 2);
  hasTools.addEventListener("change", () => (byId("chat-tools-field", HTMLElement).hidden = !hasTools.checked));
  modelChoice.addEventListener("change", () => {
    byId("chat-thinking-choice", HTMLElement).hidden = !(modelChoice.value && chosenModel().thinking_tags);
  });
  byId("chat-settings", HTMLDetailsElement).open = matchMedia("(min-width: 62rem)").matches;
  draft.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  onSubmit(form, sendDraft);
  stopButton.addEventListener("click", () => {
    running.abort();
    draft.focus();
  });
  byId("chat-clear", HTMLButtonElement).addEventListener("click", () => {
    running.abort();
    history = [];
    [log, problem].forEach((each) => each.replaceChildren());
  });
  offerCopy(byId("chat-copy", HTMLButtonElement), requestToCopy, problem);
}

/** Returns the draft's request, or else the one that brought the last reply. */
async function requestToCopy() {
  const message = await readDraft();
  if (!message && !history.length) throw new Error("Write a message first.");
  return makeRequest(message ? [...history, message] : history.slice(0, -1));
}

/** @param {any[]} messages */
function makeRequest(messages) {
  const model = chosenModel();
  const system = byId("chat-system", HTMLTextAreaElement).value;
  const sampling = [...new FormData(byId("chat-sampling", HTMLFormElement))].filter(([, value]) => value);
  const body = {
    model: model.id,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(sampling.map(([name, value]) => [name, Number(value)])),
    ...(model.thinking_tags && { enable_thinking: byId("chat-thinking", HTMLInputElement).checked }),
    ...(hasTools.checked && { tools: parseTools() }),
  };
  return { path: "v1/chat/completions", body };
}

function parseTools() {
  try {
    return JSON.parse(tools.value);
  } catch (error) {
    throw new Error(`The tools are not JSON. ${describe(error)}`, { cause: error });
  }
}

/** Returns the user's message, or null if there is none. */
async function readDraft() {
  const urls = await Promise.all([...(images.files ?? [])].map(readDataUrl));
  if (!urls.length) return draft.value.trim() ? { role: "user", content: draft.value } : null;
  const pictures = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...pictures, { type: "text", text: draft.value }] };
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function sendDraft() {
  const message = await readDraft();
  if (!message || sendButton.disabled) return;
  const parts = typeof message.content === "string" ? [{ text: message.content }] : message.content;
  const shown = parts.map((/** @type {any} */ part) =>
    part.image_url
      ? element("img", { src: part.image_url.url, alt: "Your image" })
      : element("p", { className: "text" }, part.text),
  );
  const article = element("article", { className: "user" }, element("h2", {}, "You"), ...shown);
  await exchange([message], article, () => form.reset());
}

/**
 * Sends some messages, and shows the reply. If none begins, they are left with the user, and nothing is lost.
 * @param {any[]} messages
 * @param {HTMLElement} article what shows them
 * @param {() => void} onBegin
 */
async function exchange(messages, article, onBegin) {
  const { signal } = (running = new AbortController());
  const [conversation, reply] = [history, new ChatReply(modelChoice.value)];
  [sendButton.disabled, stopButton.disabled, problem.textContent] = [true, false, ""];
  log.append(article, reply.article);
  log.scrollTop = log.scrollHeight;
  try {
    for await (const event of stream(makeRequest([...conversation, ...messages]), signal)) {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
      if (!reply.hasBegun) onBegin();
      reply.add(event);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
    reply.end(true);
  } catch (error) {
    reply.end(false);
    problem.textContent = describe(error);
  }
  [sendButton.disabled, stopButton.disabled] = [false, true];
  if (!reply.hasBegun) {
    [article, reply.article].forEach((each) => each.remove());
    return;
  }
  conversation.push(...messages, reply.message);
  log.querySelector("form")?.remove(); // the user has gone on without answering some calls
  if (reply.calls.length) askForResults(reply);
}

/** @param {ChatReply} reply */
function askForResults({ calls, article }) {
  const fields = calls.map(() => element("input", { required: true }));
  const labels = calls.map((call, index) => element("label", {}, `Result of ${call.function.name}`, fields[index]));
  const results = element("form", {}, ...labels, element("button", { className: "primary" }, "Send the results"));
  onSubmit(results, () => {
    if (sendButton.disabled) return;
    const messages = calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: fields[index].value }));
    const shown = messages.map(({ content }) => element("pre", {}, content));
    const sent = element("article", { className: "user" }, element("h2", {}, "Tool results"), ...shown);
    exchange(messages, sent, () => {
      results.remove();
      draft.focus();
    });
  });
  article.append(results);
  fields[0].focus();
}

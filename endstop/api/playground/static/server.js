// Watches the server: says when it is starting or gone, asks for a key if it wants one, and knows its models.

import { ApiError, ROOT, apiKey, call, describe, setApiKey } from "./client.js";
import { byId, element, onSubmit } from "./dom.js";

/** @typedef {{id: string, task: string, parent?: string, thinking_tags?: string[]}} Model */

const PERIOD_MS = 3000;
const TIMEOUT_MS = 15000;

const state = byId("server-state", HTMLElement);
const keyForm = byId("key-form", HTMLFormElement);
const keyField = byId("key", HTMLInputElement);
const changeKey = byId("change-key", HTMLButtonElement);

/** @type {Model[]} */
let models = [];
/** @type {(() => void)[]} */
const listeners = [];

/**
 * Keeps a list of the server's models for some tasks in a `select`, and returns a function that gives the chosen one.
 * @param {HTMLSelectElement} select
 * @param {string[]} tasks
 */
export function offerModels(select, tasks) {
  listeners.push(() => {
    const chosen = select.value;
    const fitting = models.filter((model) => tasks.includes(model.task));
    select.replaceChildren(
      ...fitting.map(({ id, parent }) =>
        element("option", { value: id, selected: id === chosen }, parent ? `${id} (an adapter of ${parent})` : id),
      ),
    );
    select.dispatchEvent(new Event("change"));
  });
  return () => {
    const model = models.find(({ id }) => id === select.value);
    if (!model) throw new Error(`This server offers you no model with the task ${tasks.join(" or ")}.`);
    return model;
  };
}

export async function watchServer() {
  onSubmit(keyForm, () => {
    setApiKey(keyField.value.trim());
    keyField.value = "";
    keyForm.hidden = true;
    loadModels();
  });
  changeKey.addEventListener("click", () => askForKey(""));
  for (;;) {
    const trouble = await checkHealth();
    if (state.textContent !== trouble) state.textContent = trouble;
    if (keyForm.hidden) await loadModels();
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

/** Returns what is wrong with the server, or "". */
async function checkHealth() {
  const response = await fetch(new URL("health", ROOT), { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  if (!response) return "The server cannot be reached. This page goes on trying.";
  if (response.ok) return "";
  const { status, unavailable } = await response.json().catch(() => ({}));
  if (status === "draining") return "The server is shutting down.";
  return `The server is starting${unavailable ? `: it waits for ${unavailable.join(", ")}` : ""}.`;
}

async function loadModels() {
  try {
    /** @type {Model[]} */
    const latest = (await call("v1/models", undefined, AbortSignal.timeout(TIMEOUT_MS))).data;
    changeKey.hidden = !apiKey();
    if (JSON.stringify(latest) === JSON.stringify(models)) return;
    models = latest;
    for (const listener of listeners) listener();
  } catch (error) {
    // A key that no header can hold fails before it is sent.
    if (error instanceof TypeError) askForKey("That is no API key.");
    if (error instanceof ApiError && error.status === 401) askForKey(apiKey() ? "The server does not know that key." : "");
    if (error instanceof ApiError && error.status === 429) state.textContent = describe(error);
  }
}

/** @param {string} problem */
function askForKey(problem) {
  byId("key-problem", HTMLElement).textContent = problem;
  keyForm.hidden = false;
  keyField.focus();
}

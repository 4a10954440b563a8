// The guided output view: one request, answered within its budget and also cut off at it.

import { ApiError, describe } from "./client.js";
import { offerCopy } from "./copy.js";
import { byId, element, highlighted, onSubmit, within } from "./dom.js";
import { GUIDED_EXAMPLES } from "./examples.js";
import { clearReply, showReply } from "./guided-reply.js";
import { locateValues, quotedValues } from "./pointers.js";
import { offerModels } from "./server.js";

const example = byId("guided-example", HTMLSelectElement);
const prompt = byId("guided-prompt", HTMLTextAreaElement);
const kind = byId("guided-kind", HTMLSelectElement);
const constraint = byId("guided-constraint", HTMLTextAreaElement);
const budget = byId("guided-budget", HTMLInputElement);
const problem = byId("guided-problem", HTMLElement);
const source = byId("guided-source", HTMLElement);
const closedPane = byId("guided-close", HTMLElement);
const cutPane = byId("guided-truncate", HTMLElement);
const chosenModel = offerModels(byId("guided-model", HTMLSelectElement), ["generate"]);

let running = new AbortController();

export function setUpGuided() {
  example.append(...GUIDED_EXAMPLES.map(({ name }) => element("option", {}, name)));
  example.addEventListener("change", () => {
    fillInExample();
    run();
  });
  budget.addEventListener("input", () => setBudget(budget.valueAsNumber));
  budget.addEventListener("change", run);
  onSubmit(byId("guided-form", HTMLFormElement), run);
  offerCopy(byId("guided-copy", HTMLButtonElement), () => makeRequest("close"), problem);
  fillInExample();
}

function fillInExample() {
  const chosen = GUIDED_EXAMPLES[example.selectedIndex];
  [prompt.value, kind.value, constraint.value] = [chosen.prompt, chosen.kind, chosen.constraint];
  setBudget(chosen.budget);
}

/** @param {number} numTokens */
function setBudget(numTokens) {
  budget.max = String(Math.max(Number(budget.max), numTokens));
  budget.value = byId("guided-budget-shown", HTMLElement).textContent = String(numTokens);
}

/** @param {"close" | "truncate"} onBudget */
function makeRequest(onBudget) {
  const model = chosenModel();
  const body = {
    model: model.id,
    messages: [{ role: "user", content: prompt.value }],
    structured_outputs: { [kind.value]: kind.value === "json" ? parseSchema() : constraint.value },
    max_tokens: budget.valueAsNumber,
    on_budget: onBudget,
    temperature: 0,
    ...(model.thinking_tags && { enable_thinking: false }),
  };
  return { path: "v1/chat/completions", body };
}

function parseSchema() {
  try {
    return JSON.parse(constraint.value);
  } catch (error) {
    throw new Error(`The schema is not JSON. ${describe(error)}`, { cause: error });
  }
}

async function run() {
  running.abort();
  const { signal } = (running = new AbortController());
  problem.replaceChildren();
  source.hidden = true;
  [closedPane, cutPane].forEach(clearReply);
  try {
    const [isJson, asked] = [kind.value === "json", prompt.value];
    const schema = isJson ? parseSchema() : null;
    const [text] = await Promise.all([
      showReply(closedPane, makeRequest("close"), isJson, signal),
      showReply(cutPane, makeRequest("truncate"), isJson, signal),
    ]);
    if (isJson && text) showQuotes(asked, quotedValues(JSON.parse(text), schema));
  } catch (error) {
    if (!signal.aborted) showProblem(error);
  }
}

/**
 * @param {string} text
 * @param {string[]} quotes
 */
function showQuotes(text, quotes) {
  const found = quotes.filter((quote) => quote && text.includes(quote));
  const stretches = found.map((it) => ({ start: text.indexOf(it), end: text.indexOf(it) + it.length, title: "x-quote" }));
  within(source, ".text").replaceChildren(...highlighted(text, stretches, "quoted"));
  source.hidden = !stretches.length;
}

/** @param {unknown} error */
function showProblem(error) {
  problem.textContent = describe(error);
  if (!(error instanceof ApiError)) return;
  const needed = error.detail.required_tokens;
  if (needed) {
    const onclick = () => {
      setBudget(needed);
      budget.focus();
      run();
    };
    problem.append(element("button", { type: "button", onclick }, `Use ${needed} tokens`));
  }
  if (error.detail.code === "invalid_constraint" && kind.value === "json") selectKeyword(error.message);
}

/**
 * Selects the part of the schema that a refusal names, as "KEYWORD at #/its/path".
 * @param {string} message
 */
function selectKeyword(message) {
  const [, keyword, path] = message.match(/(\S+) at #(\S*?)[.:,]?(?:\s|$)/) ?? [];
  if (path === undefined) return;
  const spans = locateValues(constraint.value);
  const span = spans.get(`${path}/${keyword}`) ?? spans.get(path);
  if (!span) return;
  const isAtKeyword = spans.has(`${path}/${keyword}`) || path.endsWith(`/${keyword}`);
  const start = isAtKeyword ? constraint.value.lastIndexOf(`"${keyword}"`, span.start - 1) : span.start;
  constraint.focus();
  constraint.setSelectionRange(start, span.end);
}

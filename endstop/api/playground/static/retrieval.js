// The retrieval view: it ranks documents for a query, by their embeddings or with a reranker.

import { call, describe } from "./client.js";
import { offerCopy } from "./copy.js";
import { byId, element, onSubmit } from "./dom.js";
import { offerModels } from "./server.js";

const problem = byId("retrieval-problem", HTMLElement);
const note = byId("retrieval-note", HTMLElement);
const ranking = byId("retrieval-ranking", HTMLElement);
const chosenModel = offerModels(byId("retrieval-model", HTMLSelectElement), ["embed", "rerank"]);

export function setUpRetrieval() {
  onSubmit(byId("retrieval-form", HTMLFormElement), rank);
  offerCopy(byId("retrieval-copy", HTMLButtonElement), makeRequest, problem);
}

function documents() {
  return byId("retrieval-documents", HTMLTextAreaElement).value.split("\n").filter((line) => line.trim());
}

function makeRequest() {
  const { id: model, task } = chosenModel();
  const query = byId("retrieval-query", HTMLInputElement).value;
  if (task === "rerank") return { path: "v1/rerank", body: { model, query, documents: documents() } };
  return { path: "v1/embeddings", body: { model, input: [query, ...documents()], normalize: true } };
}

async function rank() {
  [problem, note, ranking].forEach((each) => each.replaceChildren());
  try {
    const [{ path, body }, texts, startMs] = [makeRequest(), documents(), performance.now()];
    const reply = await call(path, body);
    const scores = reply.results ? rerankerScores(reply.results) : similarities(reply.data);
    const measure = reply.results ? "the reranker's score" : "cosine similarity";
    note.textContent = `Ranked by ${measure}, in ${Math.round(performance.now() - startMs)} ms.`;
    const [min, max] = [Math.min(0, ...scores), Math.max(1, ...scores)];
    const ranked = texts.map((text, index) => ({ text, value: scores[index] })).sort((a, b) => b.value - a.value);
    const items = ranked.map(({ text, value }) => {
      const score = element("p", { className: "note" }, element("meter", { min, max, value }), value.toFixed(3));
      return element("li", {}, element("span", {}, text), score);
    });
    ranking.replaceChildren(...items);
  } catch (error) {
    problem.textContent = describe(error);
  }
}

/** @param {{index: number, relevance_score: number}[]} results */
function rerankerScores(results) {
  return results.toSorted((a, b) => a.index - b.index).map((result) => result.relevance_score);
}

/** @param {{embedding: number[]}[]} data the query's, and then each document's, all of length 1 */
function similarities([query, ...others]) {
  return others.map(({ embedding }) => embedding.reduce((sum, value, index) => sum + value * query.embedding[index], 0));
}

// The cluster view: the graph's replicas, and plots, both from /stats.

import { call, describe } from "./client.js";
import { byId, element } from "./dom.js";
import { Plot } from "./plot.js";

/** @typedef {any} Replica an entry of /stats */

const PERIOD_MS = 2000;
// The roles in each column, in the order in which a request meets them. The registry stands beside preprocess.
const COLUMNS = [["ingress"], ["preprocess", "registry"], ["postprocess"], ["model"], ["prefill"]];

const view = byId("cluster-view", HTMLElement);
const problem = byId("cluster-problem", HTMLElement);
const loadPlot = new Plot("Load (1 is full)", 1);
const kvPlot = new Plot("KV pool in use, %", 100);
const hitPlot = new Plot("Prompt tokens that were cached, %", 100);
const resumePlot = new Plot("Resumes", 4);

export async function setUpCluster() {
  byId("cluster-plots", HTMLElement).append(...[loadPlot, kvPlot, hitPlot, resumePlot].map((plot) => plot.article));
  addEventListener("hashchange", refresh);
  for (;;) {
    await refresh();
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

async function refresh() {
  if (view.hidden || document.hidden) return;
  try {
    const { replicas, resumes } = await call("stats");
    problem.textContent = "";
    drawGraph(replicas);
    plot(replicas, resumes);
  } catch (error) {
    problem.textContent = describe(error);
  }
}

/** @param {Replica[]} replicas */
function drawGraph(replicas) {
  const columns = COLUMNS.map((roles) => replicas.filter(({ role }) => roles.includes(role)));
  const drawn = columns.filter((column) => column.length).map((column) => {
    const deployments = [...Map.groupBy(column, (replica) => replica.deployment)];
    return element("div", {}, ...deployments.map(([name, its]) => drawDeployment(name, its)));
  });
  const arrow = () => element("span", { ariaHidden: "true" }, "→");
  byId("cluster-graph", HTMLElement).replaceChildren(...drawn.flatMap((column) => [arrow(), column]).slice(1));
}

/**
 * @param {string} name
 * @param {Replica[]} replicas
 */
function drawDeployment(name, replicas) {
  const items = replicas.map(({ replica, error, kv, running, waiting, engine, device, uptime_s: uptime }) => {
    const state = kv ? `${engine} on ${device}, ${running} running, ${waiting} waiting` : `up ${Math.round(uptime / 60)} min`;
    return element("li", { className: error ? "bad" : "" }, element("code", {}, replica), " ", error ?? state);
  });
  return element("article", {}, element("h2", {}, name), element("ul", {}, ...items));
}

/**
 * @param {Replica[]} replicas
 * @param {number} numResumes
 */
function plot(replicas, numResumes) {
  const models = [...Map.groupBy(replicas.filter(({ role, kv }) => role === "model" && kv), (replica) => replica.model)];
  const withPool = models.filter(([, its]) => its[0].kv.total);
  /** @type {(groups: [string, Replica[]][], part: (it: Replica) => number, whole: (it: Replica) => number) => any} */
  const ratios = (groups, part, whole) =>
    new Map(groups.map(([name, its]) => [name, sum(its.map(whole)) ? sum(its.map(part)) / sum(its.map(whole)) : null]));
  loadPlot.add(ratios(models, (it) => it.load, () => 1));
  kvPlot.add(ratios(withPool, (it) => 100 * it.kv.used, (it) => it.kv.total));
  hitPlot.add(ratios(withPool, (it) => 100 * it.cached_tokens, (it) => it.prompt_tokens));
  resumePlot.add(new Map([["in all", numResumes]]));
}

/** @param {number[]} values */
function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

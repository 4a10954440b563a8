// A live plot of one figure over the last few minutes, with a line for each name.

import { element } from "./dom.js";

const MAX_SAMPLES = 150;
const LEAST_SPAN_S = 60;
const HEIGHT_PX = 150;
// Each of these stands out on both a light and a dark page.
const COLOURS = ["#e8590c", "#1c7ed6", "#2f9e44", "#ae3ec9", "#0c8599", "#c2255c"];
const GREY = "#868e96";

export class Plot {
  /** @type {{time: number, values: Map<string, number | null>}[]} */
  #samples = [];
  /** @type {string[]} */
  #names = [];
  /** @type {InstanceType<typeof uPlot> | undefined} */
  #chart;
  #frame = element("div", {});

  /**
   * @param {string} title
   * @param {number} leastTop the vertical axis reaches at least this far
   */
  constructor(title, leastTop) {
    this.leastTop = leastTop;
    this.article = element("article", {}, element("h2", {}, title), this.#frame);
    new ResizeObserver(() => this.#chart?.setSize(this.#size())).observe(this.#frame);
  }

  /** @param {Map<string, number | null>} values null leaves a gap */
  add(values) {
    this.#samples = [...this.#samples.slice(1 - MAX_SAMPLES), { time: Date.now() / 1000, values }];
    const names = [...values.keys()];
    if (!this.#chart || String(names) !== String(this.#names)) {
      this.#chart?.destroy();
      [this.#names, this.#chart] = [names, this.#newChart(names)];
    }
    const lines = names.map((name) => this.#samples.map((sample) => sample.values.get(name) ?? null));
    this.#chart.setData([this.#samples.map(({ time }) => time), ...lines]);
    this.#chart.setLegend({ idx: this.#samples.length - 1 });
  }

  #size() {
    return { width: this.#frame.clientWidth, height: HEIGHT_PX };
  }

  /** @param {string[]} names */
  #newChart(names) {
    const axis = { stroke: GREY, grid: { stroke: `${GREY}30` }, ticks: { show: false } };
    /** @type {(_: unknown, times: number[]) => string[]} */
    const clock = (_, times) => times.map((time) => new Date(1000 * time).toTimeString().slice(0, 8));
    const series = names.map((label, index) => ({ label, stroke: COLOURS[index % COLOURS.length], width: 2 }));
    return new uPlot(
      {
        ...this.#size(),
        series: [{ class: "time" }, ...series],
        axes: [{ ...axis, values: clock, space: 90, size: 30 }, axis],
        scales: {
          x: { range: (_, min) => [Math.min(min, Date.now() / 1000 - LEAST_SPAN_S), Date.now() / 1000] },
          y: { range: (_, __, max) => [0, Math.max(this.leastTop, max ?? 0)] },
        },
        cursor: { drag: { x: false } },
      },
      [[]],
      this.#frame,
    );
  }
}

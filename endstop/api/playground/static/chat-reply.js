// One reply in the chat: its thinking, its text, its tool calls and its speed.

import { element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

/** @typedef {{id: string, type: "function", function: {name: string, arguments: string}}} ToolCall */

export class ChatReply {
  /** @type {ToolCall[]} */
  calls = [];
  #content = "";
  #reasoning = "";
  #startMs = performance.now();
  #firstMs = 0;
  #finishReason = "";
  #shownReasoning = element("p", { className: "text note" });
  #thinking = element("details", { hidden: true, open: true }, element("summary", {}, "Thinking"), this.#shownReasoning);
  #shownContent = element("div", { className: "content" });
  #shownCalls = element("div", { className: "calls" });
  #figures = element("p", { className: "note figures" }, "Waiting for the first token.");

  /** @param {string} model */
  constructor(model) {
    const parts = [this.#thinking, this.#shownContent, this.#shownCalls, this.#figures];
    this.article = element("article", { className: "assistant", ariaBusy: "true" }, element("h2", {}, model), ...parts);
  }

  /** The reply as the next request repeats it. */
  get message() {
    return {
      role: "assistant",
      content: this.#content,
      ...(this.#reasoning && { reasoning_content: this.#reasoning }),
      ...(this.calls.length && { tool_calls: this.calls }),
    };
  }

  get hasBegun() {
    return this.#firstMs > 0;
  }

  /** @param {any} event */
  add({ choices, usage }) {
    if (!this.hasBegun) {
      this.#firstMs = performance.now();
      this.#figures.textContent = this.#firstToken();
    }
    if (usage) this.#showFigures(usage);
    if (!choices.length) return;
    const { delta, finish_reason: finishReason } = choices[0];
    this.#finishReason = finishReason ?? "";
    if (delta.reasoning_content) {
      this.#shownReasoning.textContent = this.#reasoning += delta.reasoning_content;
      this.#thinking.hidden = false;
    }
    if (delta.content) this.#shownContent.replaceChildren(renderMarkdown((this.#content += delta.content)));
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      this.calls[index] ??= { id, type: "function", function: { name: piece.name, arguments: "" } };
      this.calls[index].function.arguments += piece.arguments;
    }
    const lines = this.calls.map(({ function: call }) => element("pre", {}, `${call.name}(${call.arguments})`));
    this.#shownCalls.replaceChildren(...lines);
  }

  /** @param {boolean} isWhole */
  end(isWhole) {
    this.article.ariaBusy = "false";
    if (isWhole) return;
    this.calls = []; // half a call cannot be answered
    this.#figures.textContent = `${this.#firstToken()} · stopped before its end`;
  }

  #firstToken() {
    return `First token in ${Math.round(this.#firstMs - this.#startMs)} ms`;
  }

  /** @param {any} usage */
  #showFigures({ completion_tokens: numTokens, prompt_tokens: numPromptTokens, prompt_tokens_details: details }) {
    const figures = [this.#firstToken(), `${numTokens} tokens`];
    const seconds = (performance.now() - this.#firstMs) / 1000;
    if (numTokens > 1 && seconds > 0) figures.push(`${((numTokens - 1) / seconds).toFixed(1)} tokens/s`);
    figures.push(`${details.cached_tokens} of ${numPromptTokens} prompt tokens cached`);
    if (this.#finishReason === "length") figures.push("cut off at max tokens");
    this.#figures.textContent = figures.join(" · ");
  }
}

// Renders a model's Markdown. Any HTML in it stays text, and no image is fetched.

import { element } from "./dom.js";

/** @param {{raw: string}} token */
function asText({ raw }) {
  return element("span", {}, raw).innerHTML;
}

// After a tag such as <script>, marked would pass on the text that follows unescaped. So it is shown no tags at all.
const parser = new marked.Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: { image: asText },
});

/** @param {string} text */
export function renderMarkdown(text) {
  const html = parser.parse(text, { async: false });
  const fragment = DOMPurify.sanitize(html, { RETURN_DOM_FRAGMENT: true, FORBID_TAGS: ["img", "style", "form"] });
  if (!fragment) return text;
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  return fragment;
}

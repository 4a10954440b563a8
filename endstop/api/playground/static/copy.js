// Shows a request as a curl command or a Python program. Neither holds the key, and Python's needs no package.

import { ROOT, apiKey, describe } from "./client.js";
import { byId } from "./dom.js";

/** @typedef {import("./client.js").ApiRequest} ApiRequest */

const dialog = byId("copy-dialog", HTMLDialogElement);
const language = byId("copy-language", HTMLSelectElement);
const code = byId("copy-code", HTMLTextAreaElement);
const note = byId("copy-note", HTMLElement);

byId("copy-to-clipboard", HTMLButtonElement).addEventListener("click", async () => {
  code.select();
  try {
    await navigator.clipboard.writeText(code.value);
    note.textContent = "Copied.";
  } catch {
    note.textContent = "This browser keeps its clipboard from the page. The code is selected for you to copy.";
  }
});

/**
 * Has a button show the request that `makeRequest` returns, or else say in `problem` why there is none.
 * @param {HTMLButtonElement} button
 * @param {() => ApiRequest | Promise<ApiRequest>} makeRequest
 * @param {HTMLElement} problem
 */
export function offerCopy(button, makeRequest, problem) {
  button.addEventListener("click", async () => {
    try {
      const request = await makeRequest();
      const show = () => {
        code.value = (language.value === "curl" ? asCurl : asPython)(request);
        note.textContent = apiKey() ? "It reads your key from the variable ENDSTOP_API_KEY." : "";
      };
      language.onchange = show;
      show();
      dialog.showModal();
    } catch (error) {
      problem.textContent = describe(error);
    }
  });
}

/** @param {ApiRequest} request */
function asCurl({ path, body }) {
  const key = apiKey() ? `  -H "Authorization: Bearer $ENDSTOP_API_KEY" \\\n` : "";
  const url = new URL(path, ROOT).href.replaceAll("'", "%27");
  // The shell reads nothing in a quoted here-document, and no line of JSON can be the bare word that ends it.
  return `curl -g '${url}' \\\n${key}  -H 'Content-Type: application/json' --data-binary @- <<'END'
${JSON.stringify(body, null, 2)}
END
`;
}

/** @param {ApiRequest} request */
function asPython({ path, body }) {
  const key = apiKey() ? `, "Authorization": "Bearer " + os.environ["ENDSTOP_API_KEY"]` : "";
  return `import json
${key && "import os\n"}import urllib.request

body = ${pythonLiteral(body)}
headers = {"Content-Type": "application/json"${key}}
request = urllib.request.Request(${JSON.stringify(new URL(path, ROOT))}, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as response:
    print(json.dumps(json.load(response), indent=2))
`;
}

/** @param {object} value */
function pythonLiteral(value) {
  /** @type {Record<string, string>} */
  const words = { true: "True", false: "False", null: "None" };
  const stringOrWord = /"(?:[^"\\]+|\\.)*"|true|false|null/g;
  return JSON.stringify(value, null, 4).replace(stringOrWord, (found) => words[found] ?? found);
}

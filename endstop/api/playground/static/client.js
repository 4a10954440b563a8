// Calls the server, with the API key if there is one. The key is kept until the tab is closed.

/** @typedef {{path: string, body: object}} ApiRequest */

export const ROOT = new URL("..", import.meta.url);

const KEY_ITEM = "endstop-api-key";
const UNREACHABLE = "The server cannot be reached.";

export class ApiError extends Error {
  /**
   * @param {{message: string, code?: string, param?: string, required_tokens?: number}} detail
   * @param {number} status 0 if the connection failed
   */
  constructor(detail, status) {
    super(detail.message);
    this.detail = detail;
    this.status = status;
  }
}

export function apiKey() {
  return sessionStorage.getItem(KEY_ITEM);
}

/** @param {string} key */
export function setApiKey(key) {
  sessionStorage.setItem(KEY_ITEM, key);
}

/**
 * Returns a reply's JSON. With no body, it is a GET.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

/**
 * Yields a streamed reply's events, the last of which has its usage.
 * @param {ApiRequest} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* stream({ path, body }, signal) {
  const response = await send(path, { ...body, stream: true, stream_options: { include_usage: true } }, signal);
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    signal.throwIfAborted();
    if (value === undefined) throw new ApiError({ message: "The connection was lost before the reply ended." }, 0);
    const lines = (pending + value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error, response.status);
      yield event;
    }
  }
}

/**
 * Returns what to tell the user of a failure, which is nothing if they stopped the request themselves.
 * @param {unknown} error
 */
export function describe(error) {
  if (error instanceof DOMException && error.name === "AbortError") return "";
  const message = error instanceof Error ? error.message : String(error);
  return error instanceof ApiError && error.status === 429 ? `The server is busy. ${message}` : message;
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function send(path, body, signal) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (apiKey()) headers.set("Authorization", `Bearer ${apiKey()}`);
  const options = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(new URL(path, ROOT), options).catch(() => {
    signal?.throwIfAborted();
    throw new ApiError({ message: UNREACHABLE }, 0);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const fromProxy = { message: `The server answered ${response.status}. It may still be starting.` };
  throw new ApiError(reply.error ?? fromProxy, response.status);
}

// Calls the server. Paths are relative, so that the page works under any prefix.

/** @import { Block } from "./blocks.js" */
import { apiKey, keyProblem } from "./settings.js";

/**
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number} predicted_n
 * @property {number} predicted_per_second
 * @property {number} draft_n
 * @property {number} draft_n_accepted
 *
 * @typedef {{total: number, processed: number}} Progress
 *
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason?: string}[]} choices
 * @property {string} model
 * @property {Timings} [timings]
 * @property {Progress} [prompt_progress]
 *
 * @typedef {{n_ctx: number, params: Record<string, number>}} Defaults
 */

export class Refusal extends Error {
  /** @param {string} message @param {number} status @param {number} [context] The context's size, if the prompt exceeds it. */
  constructor(message, status, context) {
    super(message);
    this.status = status;
    this.context = context;
  }
}

/** @param {string} path @param {string} [body] @param {AbortSignal} [signal] @returns {Promise<Response>} */
async function call(path, body, signal) {
  const [key, problem] = [apiKey(), keyProblem()];
  if (problem) throw new Refusal(problem, 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "The server refused this API key." : "This server needs an API key.", 401);
  }
  // A proxy's error may not be JSON.
  const error = (await response.json().catch(() => null))?.error;
  throw new Refusal(error?.message ?? `HTTP ${response.status}`, response.status, error?.n_ctx);
}

/** @param {AbortSignal} signal */
export async function checkHealth(signal) {
  await call("health", undefined, signal);
}

/** @param {AbortSignal} signal @returns {Promise<string[]>} The models that can chat. */
export async function fetchModels(signal) {
  /** @type {{data: {id: string, task: string}[]}} */
  const { data } = await (await call("v1/models", undefined, signal)).json();
  return data.filter(({ task }) => task === "generate").map(({ id }) => id);
}

/** Fails for a model that is not loaded. @param {string} model @returns {Promise<Defaults>} */
export async function fetchDefaults(model) {
  const response = await call(`props?${new URLSearchParams({ model, autoload: "false" })}`);
  return (await response.json()).default_generation_settings;
}

/** @param {string} text @param {boolean} partial @returns {Promise<Block[]>} */
export async function renderMarkdown(text, partial) {
  return (await call("web/render", JSON.stringify({ text, partial }))).json();
}

/** @param {string} request @returns {Promise<number>} */
export async function countTokens(request) {
  return (await (await call("v1/chat/completions/input_tokens", request)).json()).input_tokens;
}

/** @param {string} request @param {AbortSignal} signal @returns {AsyncGenerator<Chunk>} */
export async function* streamChat(request, signal) {
  const response = await call("v1/chat/completions", request, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) throw new Error("The connection broke off.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Calls the server. Paths are relative, so that the page works under any prefix.

/**
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number} predicted_n
 * @property {number} predicted_per_second
 * @property {number} draft_n
 * @property {number} draft_n_accepted
 *
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason?: string}[]} choices
 * @property {Timings} [timings]
 *
 * @typedef {object} Props
 * @property {string} model_alias
 * @property {{params: Record<string, number>}} default_generation_settings
 */

export class Refusal extends Error {
  /** @param {string} message @param {number} status */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {string} path @param {string} key @param {RequestInit} [options] @returns {Promise<Response>} */
async function call(path, key, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  // A proxy's error may not be JSON.
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

/** @param {string} key @returns {Promise<Props>} */
export async function fetchProps(key) {
  return (await call("props", key)).json();
}

/** @param {object} request @param {string} key @param {AbortSignal} signal @returns {AsyncGenerator<Chunk>} */
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) throw new Error("the connection broke off");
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

// How a turn of the conversation looks.

/** @import { Timings } from "./client.js" */
import { element, renderMarkdown } from "./markdown.js";

/**
 * @typedef {object} Turn
 * @property {string} question
 * @property {string} reasoning
 * @property {string} answer
 * @property {Timings} [timings]
 * @property {string} [note] Why the answer is incomplete.
 * @property {string} [error]
 */

export class TurnView {
  #summary = element("summary");
  #reasoning = element("div", [], { className: "reasoning", dir: "auto" });
  #fold = element("details", [this.#summary, this.#reasoning]);
  #answer = element("div", [], { className: "answer" });
  #error = element("p", [], { className: "error", role: "alert" });
  #footer = element("footer");
  #reply = element("article", [this.#fold, this.#answer, this.#error, this.#footer], { className: "assistant" });

  /** @param {Turn} turn @param {HTMLElement} parent */
  constructor(turn, parent) {
    this.turn = turn;
    parent.append(element("article", [turn.question], { className: "user", dir: "auto" }), this.#reply);
  }

  /** @param {boolean} isRunning */
  draw(isRunning) {
    const { reasoning, answer, timings, note, error } = this.turn;
    this.#reply.ariaBusy = String(isRunning);
    this.#fold.hidden = reasoning === "";
    this.#summary.textContent = isRunning && answer === "" ? "Thinking…" : "Reasoning";
    this.#reasoning.append(reasoning.slice(this.#reasoning.textContent.length));
    replaceChanged(this.#answer, renderMarkdown(answer));
    this.#error.hidden = !error;
    this.#error.textContent = error ? `Error: ${error}` : "";
    const facts = [...(timings ? describe(timings) : []), ...(note ? [note] : [])];
    this.#footer.replaceChildren(...facts.map((fact) => element("span", [fact])));
    if (!isRunning) this.#footer.append(element("button", ["Try again"], { className: "again" }));
  }
}

/** Replaces only the blocks that changed, so that text selected in the others stays selected.
 * @param {HTMLElement} parent @param {HTMLElement[]} blocks */
function replaceChanged(parent, blocks) {
  const old = [...parent.children];
  blocks.forEach((block, index) => {
    if (index >= old.length) parent.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  });
  for (const extra of old.slice(blocks.length)) extra.remove();
}

/** @param {Timings} timings @returns {string[]} */
function describe({ predicted_n, predicted_per_second, cache_n, prompt_n, draft_n, draft_n_accepted }) {
  const acceptance = Math.round((100 * draft_n_accepted) / draft_n);
  return [
    `${predicted_n} tokens at ${predicted_per_second.toFixed(1)} tok/s`,
    `${cache_n} of ${cache_n + prompt_n} prompt tokens cached`,
    draft_n > 0 ? `${acceptance}% of ${draft_n} drafts accepted` : "no drafts",
  ];
}

// How one message looks, with its buttons.

/** @import { Message } from "./conversation.js" */
/** @import { Reply } from "./replies.js" */
import { AnswerView } from "./answer.js";
import { retry } from "./asking.js";
import { copy } from "./clipboard.js";
import { isEmpty } from "./conversation.js";
import { button, element, setText } from "./dom.js";
import { getDraft } from "./drafts.js";
import { editor } from "./editor.js";

/** @typedef {{versions: Message[], isLeftOut: boolean, isChatBusy: boolean}} Place */

export class MessageView {
  #summary = element("summary");
  #reasoning = element("div", [], { className: "reasoning", dir: "auto" });
  #fold = element("details", [this.#summary, this.#reasoning]);
  #answer = new AnswerView();
  #raw = element("pre", [], { className: "raw", hidden: true });
  #error = element("p", [], { className: "error", role: "alert" });
  #progress = element("progress", [], { ariaLabel: "Prompt read", hidden: true });
  #facts = element("span", [], { className: "facts" });
  #body = element("div");
  #counter = element("span");
  #edit = button("Edit", () => this.#openEditor(this.message.text).querySelector("textarea")?.focus());
  #retry = button("Try again", () => retry(this.message));
  /** @type {Message[]} */
  #versions = [];

  /** @param {Message} message @param {(version: Message, label: string) => void} showVersion */
  constructor(message, showVersion) {
    this.message = message;
    const step = (/** @type {string} */ sign, /** @type {string} */ ariaLabel, /** @type {number} */ by) => {
      const next = () => this.#versions.at((this.#position() + by) % this.#versions.length) ?? this.message;
      return button(sign, () => showVersion(next(), ariaLabel), { ariaLabel, className: "repeats" });
    };
    this.switcher = element("span", [step("‹", "Previous version", -1), this.#counter, step("›", "Next version", 1)]);
    const actions = [this.switcher, button("Copy", (self) => copy(this.message.text, self)), this.#edit, this.#retry];
    if (message.role === "user") {
      const files = (message.files ?? []).map(({ name, text }) =>
        element("details", [element("summary", [name]), element("pre", [text], { className: "raw" })]),
      );
      this.#body = element("div", [...files, message.text], { className: "question", dir: "auto" });
    } else {
      this.#body.append(this.#fold, this.#answer.root, this.#raw, this.#error, this.#progress);
      actions.push(button("Raw", (self) => this.#toggleRaw(self), { ariaPressed: "false" }));
    }
    const footer = element("footer", [element("span", actions, { className: "actions" }), this.#facts]);
    const ariaLabel = message.role === "user" ? "You" : "Model";
    this.root = element("article", [this.#body, footer], { className: message.role, ariaLabel });
    const draft = getDraft(message.id);
    if (draft) this.#openEditor(draft.text);
  }

  /** @param {Place} place */
  place({ versions, isLeftOut, isChatBusy }) {
    this.#versions = versions;
    this.switcher.hidden = versions.length < 2;
    setText(this.#counter, `${this.#position() + 1}/${versions.length}`);
    this.root.classList.toggle("left-out", isLeftOut);
    this.#edit.disabled = this.#retry.disabled = isChatBusy;
  }

  /** @param {Reply} [reply] If this is the answer that is being written. */
  draw(reply) {
    const { role, reasoning = "", text, error } = this.message;
    if (role === "user") return;
    if (this.root.ariaBusy !== String(Boolean(reply))) this.root.ariaBusy = String(Boolean(reply));
    this.#fold.hidden = reasoning === "";
    setText(this.#summary, reply && text === "" ? "Thinking…" : "Reasoning");
    const unseen = reasoning.slice(this.#reasoning.textContent.length);
    if (unseen) this.#reasoning.append(unseen);
    this.#answer.draw(this.message, Boolean(reply));
    if (!this.#raw.hidden) setText(this.#raw, text);
    setText(this.#error, error ? `Error: ${error}` : "");
    const isWaiting = reply && isEmpty(this.message);
    const { processed = 0, total = 0 } = (isWaiting && reply.progress) || {};
    Object.assign(this.#progress, { hidden: total === 0, max: total || 1, value: processed });
    const waiting = total ? `Reading the prompt: ${processed} of ${total} tokens` : "Waiting for the model";
    setText(this.#facts, isWaiting ? waiting : facts(this.message, Boolean(reply)).join(" · "));
  }

  /** @returns {number} */
  #position() {
    return this.#versions.findIndex(({ id }) => id === this.message.id);
  }

  /** @param {HTMLElement} toggle */
  #toggleRaw(toggle) {
    const isRaw = Boolean(this.#raw.hidden);
    [this.#raw.hidden, this.#answer.root.hidden, toggle.ariaPressed] = [!isRaw, isRaw, String(isRaw)];
    this.#raw.textContent = isRaw ? this.message.text : "";
  }

  /** @param {string} text @returns {HTMLElement} */
  #openEditor(text) {
    const opened = editor(this.message, text, () => {
      opened.remove();
      this.#edit.focus();
    });
    this.root.append(opened);
    return opened;
  }
}

/** @param {Message} message @param {boolean} isRunning @returns {string[]} */
function facts({ model, timings, note }, isRunning) {
  const all = [isRunning ? "" : note, model];
  if (timings) {
    const { predicted_n, predicted_per_second, cache_n, prompt_n, draft_n, draft_n_accepted } = timings;
    all.push(
      `${predicted_n} tokens at ${predicted_per_second.toFixed(1)} tok/s`,
      `${cache_n} of ${cache_n + prompt_n} prompt tokens cached`,
      draft_n > 0 ? `${Math.round((100 * draft_n_accepted) / draft_n)}% of ${draft_n} drafts accepted` : "",
    );
  }
  return all.flatMap((fact) => fact || []);
}

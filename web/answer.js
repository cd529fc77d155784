// An answer's text. The server renders its whole lines, and the rest shows as plain text.

/** @import { Block } from "./blocks.js" */
/** @import { Message } from "./conversation.js" */
import { build, morph } from "./blocks.js";
import { renderMarkdown } from "./client.js";
import { readRender, saveRender } from "./database.js";
import { element, setText } from "./dom.js";
import { conversations } from "./library.js";

/** A later line can still change so many blocks, as when it continues a list after a blank line. */
const OPEN_BLOCKS = 2;
/** Between two renderings of a stream lie at least so many milliseconds, and so many times what the last one took. */
const [LEAST_PAUSE_MS, PAUSE_FACTOR] = [60, 3];

export class AnswerView {
  #blocks = element("div");
  #tail = element("span", [], { className: "plain", dir: "auto" });
  root = element("div", [this.#blocks, this.#tail], { className: "answer" });
  /** The blocks that can no longer change, and the length of their text. */
  #settled = { blocks: 0, length: 0 };
  /** The length of the text that `#blocks` shows. */
  #rendered = 0;
  #tailPrefix = "";
  #isWhole = false;
  #isBusy = false;
  /** @type {[Message, boolean] | undefined} */
  #waiting;

  /** @param {Message} message @param {boolean} isRunning */
  draw(message, isRunning) {
    this.#drawTail(message.text);
    this.#waiting = [message, isRunning];
    if (!this.#isBusy) this.#catchUp();
  }

  async #catchUp() {
    this.#isBusy = true;
    while (this.#waiting) {
      const [[message, isRunning], start] = [this.#waiting, performance.now()];
      this.#waiting = undefined;
      // If the server cannot render it now, the text stays plain until the next draw.
      await (isRunning ? this.#renderLines(message.text) : this.#renderWhole({ ...message })).catch(() => {});
      this.#drawTail((this.#waiting?.[0] ?? message).text);
      const pause = Math.max(LEAST_PAUSE_MS, PAUSE_FACTOR * (performance.now() - start));
      if (isRunning) await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#isBusy = false;
  }

  /** @param {string} text */
  async #renderLines(text) {
    const [end, settled] = [text.lastIndexOf("\n") + 1, this.#settled];
    if (end <= this.#rendered) return;
    const blocks = await renderMarkdown(text.slice(settled.length, end), true);
    this.#show(blocks, settled.blocks, end);
    const closed = Math.max(0, blocks.length - OPEN_BLOCKS);
    if (closed > 0) this.#settled = { blocks: settled.blocks + closed, length: settled.length + blocks[closed].start };
    // If the lines end with the last code's own last line, its closing fence has not come yet.
    const code = [...(this.#blocks.lastElementChild?.querySelectorAll("pre") ?? [])].at(-1);
    const lastLine = code?.textContent.trimEnd().split("\n").at(-1)?.trim() ?? "";
    if (!code || !text.slice(0, end).trimEnd().endsWith(lastLine)) return;
    this.#tailPrefix = code.textContent ? "\n" : "";
    code.append(this.#tail);
  }

  /** @param {Message} message */
  async #renderWhole(message) {
    if (this.#isWhole && this.#rendered === message.text.length) return;
    const kept = message.text ? await readRender(message) : [];
    const blocks = kept ?? (await renderMarkdown(message.text, false));
    if (!kept && conversations.has(message.chat)) saveRender(message, blocks);
    this.#show(blocks, 0, message.text.length);
    this.#isWhole = true;
  }

  /** @param {Block[]} blocks @param {number} first @param {number} end */
  #show(blocks, first, end) {
    this.root.append(this.#tail);
    const old = [...this.#blocks.children].slice(first);
    for (const extra of old.slice(blocks.length)) extra.remove();
    for (const [index, block] of blocks.entries()) {
      if (index < old.length) morph(old[index], build(block));
      else this.#blocks.append(build(block));
    }
    [this.#rendered, this.#tailPrefix] = [end, ""];
  }

  /** @param {string} text */
  #drawTail(text) {
    const tail = text.slice(this.#rendered);
    setText(this.#tail, tail && this.#tailPrefix + tail);
  }
}

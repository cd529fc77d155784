// A chat is a tree of messages. An edit or a retry adds a sibling, so no version is ever replaced.

/** @import { Timings } from "./client.js" */
import { newId } from "./storage.js";

/**
 * @typedef {{name: string, text: string}} Attachment
 *
 * @typedef {object} Message
 * @property {string} id
 * @property {string} chat
 * @property {string} parent Empty for a first message.
 * @property {number} created
 * @property {"user" | "assistant"} role
 * @property {string} text
 * @property {Attachment[]} [files]
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {Timings} [timings]
 * @property {string} [note] Such as why the answer is incomplete.
 * @property {string} [error]
 *
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string} model
 * @property {string} leaf The last message of the branch that is shown.
 * @property {number} leftOut How many of the oldest messages are not sent.
 */

export class Conversation {
  /** @type {Map<string, Message>} */
  messages = new Map();

  /** @param {Partial<Chat>} [chat] */
  constructor(chat) {
    /** @type {Chat} */
    this.chat = { id: newId(), title: "", updated: Date.now(), model: "", leaf: "", leftOut: 0, ...chat };
  }

  /** @param {string} parent @param {Message["role"]} role @param {Partial<Message>} fields @returns {Message} */
  compose(parent, role, fields) {
    return { text: "", ...fields, id: newId(), chat: this.chat.id, parent, created: Date.now(), role };
  }

  /** A message is missing if storage was full for it. Those after it then follow the one before it. */
  bridgeGaps() {
    const all = [...this.messages.values()].sort((a, b) => a.created - b.created);
    for (const message of all.filter(({ parent }) => parent && !this.messages.has(parent))) {
      message.parent = all.findLast(({ created }) => created < message.created)?.id ?? "";
    }
  }

  /** Oldest first. @param {string} parent @returns {Message[]} */
  children(parent) {
    return [...this.messages.values()].filter((each) => each.parent === parent).sort((a, b) => a.created - b.created);
  }

  /** Follows the newest version at each step. @param {string} id @returns {string} */
  leafUnder(id) {
    let leaf = id;
    for (let next = this.children(leaf).at(-1); next; next = this.children(leaf).at(-1)) leaf = next.id;
    return leaf;
  }

  /** @param {string} [last] @returns {Message[]} */
  path(last = this.messages.has(this.chat.leaf) ? this.chat.leaf : this.leafUnder("")) {
    const path = [];
    for (let each = this.messages.get(last); each; each = this.messages.get(each.parent)) path.push(each);
    return path.reverse();
  }

  /** The last question is always sent. @param {Message[]} path @returns {number} */
  leftOutOf(path) {
    const lastQuestion = path.findLastIndex(({ role }) => role === "user");
    return Math.max(0, Math.min(this.chat.leftOut, lastQuestion));
  }

  /** @param {string} words In lower case. @returns {boolean} */
  mentions(words) {
    const texts = [this.chat.title, ...[...this.messages.values()].map(fullText)];
    return texts.some((text) => text.toLowerCase().includes(words));
  }
}

/** @param {Message} message @returns {boolean} */
export function isEmpty({ text, reasoning, files }) {
  return !text && !reasoning && !files?.length;
}

/** What the model reads. @param {Message} message @returns {string} */
export function fullText({ text, files = [] }) {
  const attached = files.map((file) => `<file name=${JSON.stringify(file.name)}>\n${file.text}\n</file>`);
  return [...attached, text].filter(Boolean).join("\n\n");
}

/** A question that got no answer joins the next one, since many chat templates insist that roles alternate.
 * @param {Message[]} path @returns {object[]} */
export function toRequestMessages(path) {
  /** @type {{role: string, content: string, reasoning_content?: string}[]} */
  const sent = [];
  for (const message of path.filter((each) => !isEmpty(each))) {
    const [last, content] = [sent.at(-1), fullText(message)];
    if (last?.role === message.role) last.content += `\n\n${content}`;
    else sent.push({ role: message.role, content, reasoning_content: message.reasoning || undefined });
  }
  return sent;
}

/** @param {Message} first @returns {string} */
export function titleFrom({ text, files }) {
  return [...(text.trim() || files?.[0]?.name || "").slice(0, 400).replace(/\s+/g, " ")].slice(0, 80).join("");
}

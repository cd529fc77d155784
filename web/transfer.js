// Exports chats to a file and imports them, and takes over the one chat of the page's first format.

/** @import { Chat, Message } from "./conversation.js" */
import { Conversation, titleFrom } from "./conversation.js";
import { element } from "./dom.js";
import { conversations, update } from "./library.js";
import { ifPossible } from "./storage.js";

const FORMAT = "xingserve.chats.v1";
const FIRST_FORMAT = "xingserve.chat.v1";
const MAX_FILE_BYTES = 256 << 20;

export function exportAll() {
  const chats = [...conversations.values()].map(({ chat, messages }) => ({
    ...chat,
    messages: [...messages.values()],
  }));
  const file = new Blob([JSON.stringify({ format: FORMAT, chats }, null, 1)], { type: "application/json" });
  const href = URL.createObjectURL(file);
  element("a", [], { href, download: `xingserve-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {any} object @param {string} type @param {string[]} keys @returns {boolean} */
function has(object, type, keys) {
  return keys.every((key) => typeof object?.[key] === type);
}

/** @param {any} message @returns {boolean} */
function isMessage(message) {
  const { role, files = [], reasoning = "", model = "", note = "", error = "", timings } = message ?? {};
  return (
    has(message, "string", ["id", "parent", "text"]) &&
    has(message, "number", ["created"]) &&
    ["user", "assistant"].includes(role) &&
    [reasoning, model, note, error].every((text) => typeof text === "string") &&
    (!timings || has(timings, "number", ["cache_n", "prompt_n", "predicted_n", "predicted_per_second"])) &&
    Array.isArray(files) &&
    files.every((file) => has(file, "string", ["name", "text"]))
  );
}

/** Whether each message leads back to a first one. @param {Message[]} messages @returns {boolean} */
function isTree(messages) {
  const [byParent, reached] = [Map.groupBy(messages, ({ parent }) => parent), new Set([""])];
  for (const id of reached) for (const child of byParent.get(id) ?? []) reached.add(child.id);
  return reached.size === messages.length + 1;
}

/** @param {any} chat @returns {boolean} */
function isChat(chat) {
  return (
    has(chat, "string", ["id", "title", "model", "leaf"]) &&
    has(chat, "number", ["updated", "leftOut"]) &&
    Array.isArray(chat.messages) &&
    chat.messages.every(isMessage) &&
    isTree(chat.messages)
  );
}

/** Adds what is missing here, and replaces nothing. @param {File} file @returns {Promise<number>} The file's chats. */
export async function importAll(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`it is larger than ${MAX_FILE_BYTES >> 20} MiB`);
  const read = await new Response(file).json().catch(() => null);
  if (read?.format !== FORMAT || !Array.isArray(read.chats)) throw new Error(`it is not in the format ${FORMAT}`);
  if (!read.chats.every(isChat)) throw new Error("one of its chats is damaged");
  for (const { messages, ...chat } of /** @type {(Chat & {messages: Message[]})[]} */ (read.chats)) {
    const conversation = conversations.get(chat.id) ?? new Conversation(chat);
    const missing = messages.filter(({ id }) => !conversation.messages.has(id));
    const added = missing.map((message) => ({ ...message, chat: chat.id }));
    update(conversation, {}, added);
  }
  return read.chats.length;
}

/** The old entry is removed only once the chat has been saved. @returns {Promise<Conversation | undefined>} */
export async function migrateTab() {
  const turns = ifPossible(() => JSON.parse(sessionStorage.getItem(FIRST_FORMAT) ?? "[]"));
  if (!turns?.length) return undefined;
  const conversation = new Conversation();
  /** @type {Message[]} */
  const messages = [];
  for (const { question, answer, ...rest } of turns) {
    const asked = conversation.compose(messages.at(-1)?.id ?? "", "user", { text: question });
    messages.push(asked, conversation.compose(asked.id, "assistant", { text: answer, ...rest }));
  }
  const changed = { title: titleFrom(messages[0]), leaf: messages.at(-1)?.id };
  if (await update(conversation, changed, messages)) sessionStorage.removeItem(FIRST_FORMAT);
  return conversation;
}

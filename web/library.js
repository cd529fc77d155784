// All chats, in memory. Each change also goes to the database and to the other tabs.

/** @import { Chat, Message } from "./conversation.js" */
import { Conversation } from "./conversation.js";
import { erase, readAll, save } from "./database.js";

/** @typedef {{chat: Chat, changed?: Partial<Chat>, added: Message[], dropped: string[]}} Change Without `changed`, it deletes the chat. */

/** @type {Map<string, Conversation>} */
export const conversations = new Map();
/** Fires "change". */
export const library = new EventTarget();
const otherTabs = new BroadcastChannel("xingserve.chats.v1");

/** @param {Change} change */
function apply({ chat, changed, added, dropped }) {
  const conversation = conversations.get(chat.id) ?? new Conversation(chat);
  Object.assign(conversation.chat, changed);
  for (const message of added) conversation.messages.set(message.id, message);
  for (const id of dropped) conversation.messages.delete(id);
  if (changed) conversations.set(chat.id, conversation);
  else conversations.delete(chat.id);
  library.dispatchEvent(new Event("change"));
}

/** @param {Change} change */
function publish(change) {
  apply(change);
  otherTabs.postMessage(change);
}

/** Adds the conversation if it is new, or had been deleted.
 * @param {Conversation} conversation @param {Partial<Chat>} changed @param {Message[]} [messages] @param {string[]} [dropped]
 * @returns {Promise<boolean>} Whether it was saved. */
export function update(conversation, changed, messages = [], dropped = []) {
  const { chat } = conversation;
  const isNew = !conversations.has(chat.id);
  const added = isNew ? [...conversation.messages.values(), ...messages] : messages;
  if (isNew) conversations.set(chat.id, conversation);
  publish({ chat, changed, added, dropped });
  return save(chat, isNew ? chat : changed, added, dropped);
}

/** @param {Conversation} conversation */
export function remove({ chat }) {
  publish({ chat, added: [], dropped: [] });
  erase(chat.id);
}

const [chats, messages] = await readAll();
for (const chat of chats) conversations.set(chat.id, new Conversation(chat));
for (const message of messages) conversations.get(message.chat)?.messages.set(message.id, message);
for (const conversation of conversations.values()) conversation.bridgeGaps();
otherTabs.onmessage = ({ data }) => apply(data);

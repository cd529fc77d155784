// The IndexedDB database. Each message is a record of its own, so two tabs never write over each other's.

/** @import { Chat, Message } from "./conversation.js" */
/** @import { Block } from "./blocks.js" */
import { reportStorage } from "./storage.js";

const [NAME, VERSION] = ["xingserve", 1];
/** `renders` is only a cache of the server's work, which keeps answers readable while the server is down. */
const KEYS = { chats: "id", messages: ["chat", "id"], renders: ["chat", "id"] };

/** @typedef {Record<keyof typeof KEYS, IDBObjectStore>} Stores */

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @returns {Promise<IDBDatabase>} */
async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    for (const [name, keyPath] of Object.entries(KEYS)) request.result.createObjectStore(name, { keyPath });
  };
  const opened = await result(request);
  opened.onversionchange = () => opened.close();
  return opened;
}

const database = await open().catch(reportStorage);

/** @param {IDBTransactionMode} mode @returns {Stores} */
function stores(mode) {
  if (!database) throw new Error("the database is not open");
  const transaction = database.transaction(Object.keys(KEYS), mode);
  const [chats, messages, renders] = Object.keys(KEYS).map((name) => transaction.objectStore(name));
  return { chats, messages, renders };
}

/** @param {(stores: Stores) => void} change @returns {Promise<boolean>} Whether it was saved. */
function write(change) {
  return new Promise((resolve, reject) => {
    const all = stores("readwrite");
    all.chats.transaction.oncomplete = () => resolve(true);
    all.chats.transaction.onabort = () => reject(all.chats.transaction.error);
    change(all);
  }).catch((error) => {
    reportStorage(error);
    return false;
  });
}

/** @returns {Promise<[Chat[], Message[]]>} */
export async function readAll() {
  try {
    const { chats, messages } = stores("readonly");
    return await Promise.all([result(chats.getAll()), result(messages.getAll())]);
  } catch (error) {
    reportStorage(error);
    return [[], []];
  }
}

/** Of a chat that is stored already, only the `changed` fields are written.
 * @param {Chat} chat @param {Partial<Chat>} changed @param {Message[]} added @param {string[]} dropped
 * @returns {Promise<boolean>} */
export function save(chat, changed, added, dropped) {
  return write(({ chats, messages }) => {
    for (const message of added) messages.put(message);
    for (const id of dropped) messages.delete([chat.id, id]);
    // With nothing to read first, the write can finish even while the tab closes.
    if (Object.keys(changed).length === 0) return messages.transaction.commit();
    const stored = chats.get(chat.id);
    stored.onsuccess = () => chats.put({ ...chat, ...stored.result, ...changed });
  });
}

/** @param {string} chat */
export function erase(chat) {
  write(({ chats, messages, renders }) => {
    chats.delete(chat);
    for (const store of [messages, renders]) store.delete(IDBKeyRange.bound([chat], [chat, []]));
  });
}

/** @param {Message} message @returns {Promise<Block[] | undefined>} */
export async function readRender({ chat, id, text }) {
  const read = async () => result(stores("readonly").renders.get([chat, id]));
  const render = await read().catch(() => undefined);
  return render?.length === text.length ? render.blocks : undefined;
}

/** @param {Message} message @param {Block[]} blocks */
export function saveRender({ chat, id, text }, blocks) {
  write(({ renders }) => renders.put({ chat, id, length: text.length, blocks }));
}

// Small values in the browser's storage, and the report that storage has failed.

import { notify } from "./notices.js";

let lastReport = Number.NEGATIVE_INFINITY;
const REPORT_EVERY_MS = 60_000;

/** @param {unknown} error */
export function reportStorage(error) {
  if (performance.now() - lastReport < REPORT_EVERY_MS) return;
  lastReport = performance.now();
  const isFull = error instanceof DOMException && error.name === "QuotaExceededError";
  const cause = isFull ? "This browser's storage is full" : "This browser's storage cannot be used";
  notify("storage", `${cause}, so changes are not being saved. Export your chats before you close this tab.`);
}

/** The page goes on working from memory if storage is full or forbidden.
 * @template T @param {() => T} useStorage @returns {T | undefined} */
export function ifPossible(useStorage) {
  try {
    return useStorage();
  } catch (error) {
    reportStorage(error);
    return undefined;
  }
}

/** `crypto.randomUUID` is missing on plain HTTP. @returns {string} */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

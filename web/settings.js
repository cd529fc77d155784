// The settings panel. Its values are kept in localStorage, and the API key only until the tab closes.

/** @import { Props } from "./client.js" */

const STORED = "xingserve.settings.v1";
const STORED_KEY = "xingserve.key";

export const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("settings"));
export const keyField = /** @type {HTMLInputElement} */ (document.getElementById("key"));
const fields = [.../** @type {NodeListOf<HTMLInputElement>} */ (dialog.querySelectorAll("[name]"))];

/** A browser may forbid storage, or have run out of it. The page then works without saving.
 * @template T @param {() => T} useStorage @returns {T | undefined} */
export function ifPossible(useStorage) {
  try {
    return useStorage();
  } catch (error) {
    console.warn(error);
    return undefined;
  }
}

/** @returns {Record<string, string>} */
function values() {
  return Object.fromEntries(fields.map((field) => [field.name, field.value]));
}

export function restoreSettings() {
  const saved = ifPossible(() => JSON.parse(localStorage.getItem(STORED) ?? "{}"));
  for (const field of fields) field.value = saved?.[field.name] ?? "";
  keyField.value = ifPossible(() => sessionStorage.getItem(STORED_KEY)) ?? "";
  dialog.addEventListener("input", () => {
    ifPossible(() => localStorage.setItem(STORED, JSON.stringify(values())));
    ifPossible(() => sessionStorage.setItem(STORED_KEY, keyField.value));
  });
}

/** @param {Props} props */
export function showDefaults({ default_generation_settings: { params } }) {
  for (const field of fields.filter(({ name }) => name in params && name !== "seed")) {
    field.placeholder = String(Number(params[field.name].toFixed(4)));
  }
  const limit = fields.find(({ name }) => name === "max_tokens");
  if (limit && params.n_predict >= 0) limit.placeholder = String(params.n_predict);
}

/** @param {object[]} messages @returns {object} */
export function chatRequest(messages) {
  const { system, thinking, ...numbers } = values();
  const given = Object.entries(numbers).filter(([, text]) => text !== "");
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
    reasoning_format: "deepseek",
    ...Object.fromEntries(given.map(([name, text]) => [name, Number(text)])),
  };
}

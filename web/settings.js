// The settings panel. Its values are kept in localStorage, and the API key only until the tab closes.

/** @import { Defaults } from "./client.js" */
import { element, find } from "./dom.js";
import { NUMBERS, readNumber } from "./numbers.js";
import { ifPossible } from "./storage.js";

const STORED = "xingserve.settings.v1";
const STORED_KEY = "xingserve.key";

const dialog = find("#settings", HTMLDialogElement);
export const keyField = find("#key", HTMLInputElement);
for (const [name, { least = -1, placeholder = "" }] of Object.entries(NUMBERS)) {
  // A phone's keypad for decimals has no minus sign.
  const field = element("input", [], { name, placeholder, inputMode: least < 0 ? "text" : "decimal" });
  find("#defaults-note", HTMLElement).before(element("div", [element("label", [name, field])]));
}
const fields = [.../** @type {NodeListOf<HTMLInputElement>} */ (dialog.querySelectorAll("[name]"))];
for (const field of [keyField, ...fields]) {
  const id = `${field.name || "key"}-problem`;
  field.closest("div")?.append(element("p", [], { id, className: "error", ariaLive: "polite" }));
  field.setAttribute("aria-describedby", id);
}

/** What the fields held when the panel opened. @type {Record<string, string>} */
let before = {};

/** @param {HTMLInputElement} field @param {string} problem */
export function showProblem(field, problem) {
  field.ariaInvalid = String(problem !== "");
  find(`#${field.getAttribute("aria-describedby")}`, HTMLElement).textContent = problem;
}

/** @param {HTMLInputElement} field @returns {boolean} Whether it is valid. */
function check(field) {
  const problem = field.name in NUMBERS ? readNumber(field.name, field.value).problem : undefined;
  showProblem(field, problem ?? "");
  return !problem;
}

/** @returns {Record<string, string>} */
function stored() {
  return JSON.parse(localStorage.getItem(STORED) ?? "{}");
}

/** Writes one field only, so that another tab's changes stay. @param {string} name @param {string} value */
function save(name, value) {
  ifPossible(() => localStorage.setItem(STORED, JSON.stringify({ ...stored(), [name]: value })));
}

/** @param {Record<string, string> | undefined} values @param {Record<string, string>} [former] */
function restore(values, former) {
  for (const field of fields.filter(({ name }) => !former || values?.[name] !== former[name])) {
    field.value = before[field.name] = values?.[field.name] ?? "";
    check(field);
  }
}

export function openSettings() {
  if (dialog.open) return;
  before = Object.fromEntries(fields.map(({ name, value }) => [name, value]));
  dialog.showModal();
}

/** Shows the first wrong value, if there is one. @returns {boolean} */
export function checkSettings() {
  const wrong = fields.find((field) => !check(field));
  if (wrong) openSettings();
  wrong?.focus();
  return !wrong;
}

/** @returns {string} */
export function apiKey() {
  return keyField.value.trim();
}

/** A browser cannot put other characters in a header. @returns {string} */
export function keyProblem() {
  return /^[ -~]*$/.test(apiKey()) ? "" : "An API key can hold only ASCII letters, digits and punctuation.";
}

/** @param {Defaults["params"]} [params] */
export function showDefaults(params = {}) {
  for (const field of fields.filter(({ name }) => name in NUMBERS && name !== "seed")) {
    const value = params[field.name === "max_tokens" ? "n_predict" : field.name];
    const isShown = value !== undefined && (field.name !== "max_tokens" || value >= 0);
    field.placeholder = isShown ? String(Number(value.toFixed(4))) : (NUMBERS[field.name].placeholder ?? "");
  }
}

/** @param {string} model @param {object[]} messages @returns {string} As JSON. */
export function chatRequest(model, messages) {
  const { system, thinking, ...typed } = Object.fromEntries(fields.map(({ name, value }) => [name, value]));
  const request = JSON.stringify({
    model,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
    reasoning_format: "deepseek",
    stream: true,
    timings_per_token: true,
    return_progress: true,
  });
  const numbers = Object.keys(typed).map((name) => [name, readNumber(name, typed[name]).json]);
  return `${request.slice(0, -1)}${numbers.map(([name, json]) => (json ? `,"${name}":${json}` : "")).join("")}}`;
}

restore(ifPossible(stored));
keyField.value = ifPossible(() => sessionStorage.getItem(STORED_KEY)) ?? "";
keyField.addEventListener("input", () => ifPossible(() => sessionStorage.setItem(STORED_KEY, keyField.value)));
for (const field of fields) {
  field.addEventListener("input", () => save(field.name, check(field) ? field.value : before[field.name]));
}
for (const attempt of ["submit", "cancel"]) {
  dialog.addEventListener(attempt, (event) => checkSettings() || event.preventDefault());
}
// A browser closes the panel at the second Escape, whatever the page says.
dialog.addEventListener("close", () => {
  for (const field of fields.filter((each) => !check(each))) field.value = before[field.name];
  fields.forEach(check);
});
addEventListener("storage", ({ key, newValue, oldValue }) => {
  if (key === STORED) restore(JSON.parse(newValue ?? "{}"), JSON.parse(oldValue ?? "{}"));
});

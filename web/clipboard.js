// Copy buttons.

import { notify } from "./notices.js";

const CONFIRM_MS = 1500;

/** Plain HTTP has no `navigator.clipboard`, except on localhost. @param {string} text */
async function write(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const supply = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!isCopied) throw new Error("refused");
}

/** @param {string} text @param {HTMLElement} button */
export async function copy(text, button) {
  try {
    await write(text);
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), CONFIRM_MS);
  } catch {
    notify("copy", "The copy failed, because the browser did not allow it. Select the text to copy it.");
  }
}

// The box in which a message is edited. Its text is a draft, so it survives a reload.

/** @import { Message } from "./conversation.js" */
import { edit } from "./asking.js";
import { button, element, isSendKey } from "./dom.js";
import { setDraft } from "./drafts.js";

/** @param {Message} message @param {string} text @param {() => void} onClose @returns {HTMLElement} */
export function editor(message, text, onClose) {
  const rows = Math.min(16, 1 + text.split("\n").length + Math.floor(text.length / 80));
  const field = element("textarea", [], { value: text, rows, ariaLabel: "Edited text", dir: "auto" });
  const close = () => {
    setDraft(message.id);
    onClose();
  };
  const save = () => {
    if ((field.value.trim() || message.files?.length) && edit(message, field.value)) close();
  };
  field.addEventListener("input", () => setDraft(message.id, { text: field.value, files: [] }));
  field.addEventListener("keydown", (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    save();
  });
  const buttons = [button("Cancel", close), button("Save", save, { className: "primary" })];
  return element("div", [field, element("div", buttons, { className: "row" })], { className: "editor" });
}

// Notices above the message box: problems, and offers such as Undo.

import { button, element, find } from "./dom.js";

const list = find("#notices", HTMLElement);
/** @type {Map<string, HTMLElement>} */
const shown = new Map();

/** Replaces any notice on the same topic.
 * @param {string} topic @param {string} text @param {Record<string, () => void>} [actions] By their labels. */
export function notify(topic, text, actions = {}) {
  dismiss(topic);
  const closing = (/** @type {(() => void) | undefined} */ act) => () => {
    dismiss(topic);
    find("#message", HTMLElement).focus();
    act?.();
  };
  const buttons = Object.entries(actions).map(([label, act]) => button(label, closing(act)));
  const close = button("×", closing(undefined), { ariaLabel: "Dismiss", className: "quiet" });
  const notice = element("div", [element("span", [text]), ...buttons, close], { role: "alert" });
  shown.set(topic, notice);
  list.append(notice);
}

/** @param {string} topic */
export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** @param {unknown} error @returns {string} */
export function causeOf(error) {
  return error instanceof Error ? error.message : String(error);
}

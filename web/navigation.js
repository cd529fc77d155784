// Which chat this tab shows. The address holds its id, and a new tab opens the one that was shown last.

import { Conversation } from "./conversation.js";
import { conversations } from "./library.js";
import { ifPossible } from "./storage.js";

export const NEW = "new";
const LAST_SHOWN = "xingserve.shown.v1";

/** It enters the library with its first message. */
export let shown = new Conversation();
/** Fires "open". */
export const navigation = new EventTarget();

/** All chats that have not begun share one draft. @param {Conversation} conversation @returns {string} */
export function boxOf({ chat }) {
  return conversations.has(chat.id) ? chat.id : NEW;
}

export function rememberShown() {
  const id = boxOf(shown);
  history.replaceState(null, "", `#${id}`);
  ifPossible(() => localStorage.setItem(LAST_SHOWN, id));
}

/** @param {string} [id] */
export function open(id = location.hash.slice(1) || (ifPossible(() => localStorage.getItem(LAST_SHOWN)) ?? NEW)) {
  shown = conversations.get(id) ?? new Conversation({ model: shown.chat.model });
  rememberShown();
  navigation.dispatchEvent(new Event("open"));
}

addEventListener("hashchange", () => open());

// Text that has been typed and not sent. It is in localStorage, which saves at once, even as a tab closes.
//
// Each tab has its own entry for a box. A tab without one takes over another's, which may have been closed.
// If that tab is still open, it notices and writes its entry again.

/** @import { Attachment } from "./conversation.js" */
import { ifPossible, newId } from "./storage.js";

/** @typedef {{text: string, files: Attachment[]}} Draft */

const PREFIX = "xingserve.draft.v1";
const TAB = "xingserve.tab";

// A duplicated tab inherits sessionStorage, so each load takes a new name.
const [tab, tabBeforeReload] = [newId(), ifPossible(() => sessionStorage.getItem(TAB))];
ifPossible(() => sessionStorage.setItem(TAB, tab));
/** By box: the id of a chat, of a message that is being edited, or "new". @type {Map<string, Draft>} */
const own = new Map();

/** @param {string} box @param {Draft} [draft] @returns {boolean} Whether it was saved. */
export function setDraft(box, draft) {
  const key = `${PREFIX}/${box}/${tab}`;
  if (draft) own.set(box, draft);
  else own.delete(box);
  const store = () => (draft ? localStorage.setItem(key, JSON.stringify(draft)) : localStorage.removeItem(key));
  return ifPossible(() => store() === undefined) ?? false;
}

/** @param {string} box @returns {string[]} */
function keysOf(box) {
  return Object.keys(localStorage).filter((key) => key.startsWith(`${PREFIX}/${box}/`));
}

/** @param {string} box @returns {Draft | undefined} */
export function getDraft(box) {
  ifPossible(() => {
    const keys = own.has(box) ? [] : keysOf(box);
    const key = keys.find((each) => each.endsWith(`/${tabBeforeReload}`)) ?? keys[0];
    if (key && setDraft(box, JSON.parse(localStorage[key]))) localStorage.removeItem(key);
  });
  return own.get(box);
}

/** @param {string} box @returns {Draft | undefined} What there was. */
export function takeDraft(box) {
  const draft = getDraft(box);
  setDraft(box);
  return draft;
}

addEventListener("storage", ({ key, newValue }) => {
  const [prefix, box, writer] = key?.split("/") ?? [];
  if (prefix === PREFIX && writer === tab && newValue === null) setDraft(box, own.get(box));
});

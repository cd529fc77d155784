// The list of chats: search, rename, delete, export and import.

/** @import { Conversation } from "./conversation.js" */
import { button, element, find, isComposing, setChildren, setText } from "./dom.js";
import { setDraft, takeDraft } from "./drafts.js";
import { conversations, remove, update } from "./library.js";
import { open, shown } from "./navigation.js";
import { causeOf, notify } from "./notices.js";
import { exportAll, importAll } from "./transfer.js";

const [search, chooser] = [find("#search", HTMLInputElement), find("#import-file", HTMLInputElement)];
const toggle = find("#show-chats", HTMLElement);
/** @type {WeakMap<Conversation, HTMLElement>} */
const rows = new WeakMap();

/** On a narrow screen the list takes the place of the chat. @param {boolean} isShown */
export function showSidebar(isShown) {
  toggle.ariaExpanded = String(isShown);
}

/** @param {Conversation} conversation @param {HTMLElement} link */
function rename(conversation, link) {
  const field = element("input", [], { value: conversation.chat.title, ariaLabel: "Title", dir: "auto" });
  field.addEventListener("keydown", (event) => {
    if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
    if (event.key === "Escape") field.value = "";
    event.preventDefault();
    field.blur();
    link.focus();
  });
  field.addEventListener("blur", () => {
    link.hidden = false;
    queueMicrotask(() => field.remove());
    if (field.value.trim()) update(conversation, { title: field.value.trim() });
  });
  link.hidden = true;
  link.after(field);
  field.select();
}

/** The chat leaves the browser's storage at once, and Undo brings it back from memory. @param {Conversation} conversation */
function erase(conversation) {
  const { id, title } = conversation.chat;
  const drafts = new Map([id, ...conversation.messages.keys()].map((box) => [box, takeDraft(box)]));
  if (conversation === shown) open("");
  remove(conversation);
  const undo = () => {
    for (const [box, draft] of drafts) setDraft(box, draft);
    update(conversation, {});
    open(id);
  };
  notify(`deleted ${id}`, `Deleted “${title}”.`, { Undo: undo });
  find("#notices > :last-child button", HTMLElement).focus();
}

/** @param {Conversation} conversation @returns {HTMLElement} */
function row(conversation) {
  const link = button("", () => open(conversation.chat.id), { className: "title", dir: "auto" });
  const made = element("li", [
    link,
    button("✎", () => rename(conversation, link), { ariaLabel: "Rename", title: "Rename", className: "quiet" }),
    button("×", () => erase(conversation), { ariaLabel: "Delete", title: "Delete", className: "quiet" }),
  ]);
  rows.set(conversation, made);
  return made;
}

export function drawSidebar() {
  const words = search.value.trim().toLowerCase();
  const found = [...conversations.values()].filter((each) => !words || each.mentions(words));
  const drawn = found
    .sort((a, b) => b.chat.updated - a.chat.updated)
    .map((conversation) => {
      const made = rows.get(conversation) ?? row(conversation);
      setText(made.children[0], conversation.chat.title || "Untitled");
      made.ariaCurrent = String(conversation === shown);
      return made;
    });
  setChildren(find("#chats", HTMLElement), drawn);
  setText(find("#no-chats", HTMLElement), found.length > 0 ? "" : words ? "No chat has these words." : "No chats yet.");
}

search.addEventListener("input", drawSidebar);
toggle.addEventListener("click", () => showSidebar(toggle.ariaExpanded !== "true"));
find("#export", HTMLElement).addEventListener("click", exportAll);
find("#import", HTMLElement).addEventListener("click", () => chooser.click());
chooser.addEventListener("change", async () => {
  const [file] = chooser.files ?? [];
  chooser.value = "";
  if (!file) return;
  const outcome = await importAll(file).then(
    (count) => `Imported ${count} ${count === 1 ? "chat" : "chats"}.`,
    (error) => `${file.name} is not imported: ${causeOf(error)}.`,
  );
  notify("import", outcome);
});

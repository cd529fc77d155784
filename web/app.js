// The chat page. This file joins its parts: each change of state leads to a redraw from here.

import { send } from "./asking.js";
import { box, giveBack, restoreDraft } from "./composer.js";
import { check, connection, picker, showModel } from "./connection.js";
import { find, isSendKey } from "./dom.js";
import { takeDraft } from "./drafts.js";
import { conversations, library, update } from "./library.js";
import { NEW, navigation, open, rememberShown, shown } from "./navigation.js";
import { dismiss } from "./notices.js";
import { running, streams } from "./replies.js";
import { openSettings } from "./settings.js";
import { drawSidebar, showSidebar } from "./sidebar.js";
import { drawStream, drawTranscript, scrollToEnd } from "./transcript.js";
import { migrateTab } from "./transfer.js";

const [sendButton, stopButton] = [find("#send", HTMLElement), find("#stop", HTMLElement)];
const migrated = await migrateTab();
let awaitsFrame = false;

function draw() {
  const focused = document.activeElement;
  [sendButton.hidden, stopButton.hidden] = [running.has(shown.chat.id), !running.has(shown.chat.id)];
  drawTranscript();
  drawSidebar();
  if (focused?.matches("button") && (!focused.checkVisibility() || focused.matches(":disabled"))) focusBox();
}

/** On a touch screen, that would raise the keyboard over the chat. */
function focusBox() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}

/** @param {Event} event */
function submit(event) {
  event.preventDefault();
  send();
  scrollToEnd();
}

library.addEventListener("change", () => {
  const isKept = conversations.has(shown.chat.id);
  if (isKept && location.hash === `#${NEW}`) rememberShown();
  if (isKept || location.hash === `#${NEW}`) return draw();
  // The chat was deleted from elsewhere, and what is being typed goes along to a new one.
  const draft = takeDraft(shown.chat.id);
  open(NEW);
  if (draft) giveBack(draft);
});
navigation.addEventListener("open", () => {
  dismiss("reply");
  showSidebar(false);
  showModel(shown.chat.model);
  restoreDraft();
  draw();
  scrollToEnd();
  focusBox();
});
streams.addEventListener("chunk", () => {
  if (awaitsFrame) return;
  awaitsFrame = true;
  requestAnimationFrame(() => {
    awaitsFrame = false;
    drawStream();
  });
});
connection.addEventListener("change", () => drawTranscript(true));

// After a first click, another button may lie under the pointer, as Stop does in the place of Send.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !(event.target instanceof Element && event.target.matches("button:not(.repeats)"))) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
find("#composer", HTMLElement).addEventListener("submit", submit);
box.addEventListener("keydown", (event) => isSendKey(event) && submit(event));
stopButton.addEventListener("click", () => running.get(shown.chat.id)?.controller.abort());
find("#new-chat", HTMLElement).addEventListener("click", () => open(NEW));
find("#open-settings", HTMLElement).addEventListener("click", openSettings);
picker.addEventListener("change", () => {
  shown.chat.model = picker.value;
  if (conversations.has(shown.chat.id)) update(shown, { model: picker.value });
  showModel(picker.value);
});

const typedWhileLoading = box.value;
open(migrated?.chat.id);
if (typedWhileLoading) giveBack({ text: typedWhileLoading, files: [] });
check(true);

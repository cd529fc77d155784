// Sending, retrying and editing, and the ways on when the server refuses.

/** @import { Conversation, Message } from "./conversation.js" */
/** @import { Draft } from "./drafts.js" */
import { Refusal } from "./client.js";
import { giveBack, peekDraft, showDraft } from "./composer.js";
import { check, currentModel } from "./connection.js";
import { isEmpty, titleFrom } from "./conversation.js";
import { setDraft, takeDraft } from "./drafts.js";
import { conversations, remove, update } from "./library.js";
import { boxOf, NEW, open, shown } from "./navigation.js";
import { causeOf, dismiss, notify } from "./notices.js";
import { answerTo, dropEmptyAnswers, fewestToLeaveOut, running } from "./replies.js";
import { checkSettings, openSettings } from "./settings.js";

/** @returns {boolean} */
function canAsk() {
  return !running.has(shown.chat.id) && checkSettings();
}

/** Sends what is in the box. */
export function send() {
  const draft = peekDraft();
  if (!draft || !canAsk()) return;
  setDraft(boxOf(shown));
  showDraft();
  const question = shown.compose(shown.path().at(-1)?.id ?? "", "user", draft);
  update(shown, shown.chat.title ? {} : { title: titleFrom(question) }, [question]);
  ask(shown, question, draft);
}

/** @param {Message} message A question, or one of its answers. */
export function retry(message) {
  const question = message.role === "user" ? message : shown.messages.get(message.parent);
  if (question && canAsk()) ask(shown, question);
}

/** Adds a version of the message. @param {Message} message @param {string} text @returns {boolean} Whether it could. */
export function edit({ parent, role, files, reasoning }, text) {
  if (!canAsk()) return false;
  const version = shown.compose(parent, role, role === "user" ? { text, files } : { text, reasoning, note: "edited" });
  update(shown, { leaf: version.id }, [version]);
  if (role === "user") ask(shown, version);
  return true;
}

/** @param {Conversation} conversation @param {Message} question @param {Draft} [draft] If it came from the box. */
async function ask(conversation, question, draft) {
  dismiss("reply");
  const shownBefore = conversation.chat.leaf;
  const { answer, error } = await answerTo(conversation, question, currentModel());
  check(true);
  if (!conversations.has(conversation.chat.id)) return;
  const refusal = error instanceof Refusal ? error : undefined;
  if (refusal?.status === 401) openSettings();
  if (dropEmptyAnswers(conversation, question, shownBefore) && error) {
    notify("reply", `No new answer came. ${causeOf(error)}`);
  }
  if (!refusal?.context || !isEmpty(answer) || conversation !== shown) return;
  if (draft) {
    // The question goes back into the box, where it can be shortened.
    update(conversation, { leaf: question.parent }, [], [question.id, answer.id]);
    if (conversation.messages.size === 0) remove(conversation);
    giveBack(draft);
  }
  offerRoom(question, refusal.context, Boolean(draft));
}

/** @param {Message} question @param {number} context @param {boolean} isInBox */
function offerRoom(question, context, isInBox) {
  const [conversation, earlier] = [shown, shown.path(question.parent)];
  const tooLong = `This message, with any system prompt, is too long for the model's context of ${context} tokens.`;
  if (earlier.length === 0) return notify("reply", `${tooLong} Shorten it.`);
  const leaveOut = async () => {
    const last = isInBox ? { ...question, ...peekDraft() } : question;
    const leftOut = await fewestToLeaveOut([...earlier, last], currentModel(), context);
    if (leftOut === undefined) return notify("reply", `${tooLong} Shorten it.`);
    update(conversation, { leftOut });
    if (conversation === shown) isInBox ? send() : retry(question);
  };
  const carry = () => {
    const draft = isInBox ? takeDraft(boxOf(conversation)) : { text: question.text, files: question.files ?? [] };
    open(NEW);
    if (draft) giveBack(draft);
  };
  notify("reply", `This chat no longer fits in the model's context of ${context} tokens. Your message is kept.`, {
    "Leave out the oldest turns": () => leaveOut().catch((error) => notify("reply", causeOf(error))),
    "Move it to a new chat": carry,
  });
}

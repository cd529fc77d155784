// Asks the model, and writes its answer into the conversation as it streams.

/** @import { Progress } from "./client.js" */
/** @import { Conversation, Message } from "./conversation.js" */
import { countTokens, streamChat } from "./client.js";
import { isEmpty, toRequestMessages } from "./conversation.js";
import { conversations, library, update } from "./library.js";
import { causeOf } from "./notices.js";
import { chatRequest } from "./settings.js";

const SAVE_EVERY_MS = 1000;
/** Leaving out turns stops at this share of the context, so that an answer has room. */
const ROOMY = 0.6;

/** @typedef {{answer: Message, controller: AbortController, progress?: Progress}} Reply */

/** By chat. An answer goes on while another chat is shown. @type {Map<string, Reply>} */
export const running = new Map();
/** Fires "chunk". */
export const streams = new EventTarget();

/** Adds an answer to the question, as its newest version.
 * @param {Conversation} conversation @param {Message} question @param {string} model
 * @returns {Promise<{answer: Message, error?: unknown}>} */
export async function answerTo(conversation, question, model) {
  const [path, { id }] = [conversation.path(question.id), conversation.chat];
  const request = chatRequest(model, toRequestMessages(path.slice(conversation.leftOutOf(path))));
  // The note stays if the tab closes before the end.
  const answer = conversation.compose(question.id, "assistant", { reasoning: "", note: "unfinished" });
  /** @type {Reply} */
  const reply = { answer, controller: new AbortController() };
  running.set(id, reply);
  update(conversation, { leaf: answer.id, updated: answer.created, model }, [answer]);
  const save = () => void (conversations.has(id) && update(conversation, {}, [answer]));
  const saving = setInterval(save, SAVE_EVERY_MS);
  addEventListener("pagehide", save);
  let note;
  let error;
  try {
    for await (const { choices, ...chunk } of streamChat(request, reply.controller.signal)) {
      answer.reasoning += choices[0]?.delta.reasoning_content ?? "";
      answer.text += choices[0]?.delta.content ?? "";
      [answer.model, answer.timings] = [chunk.model, chunk.timings ?? answer.timings];
      reply.progress = chunk.prompt_progress ?? reply.progress;
      if (choices[0]?.finish_reason === "length") note = "reached the token limit or the end of the context";
      streams.dispatchEvent(new Event("chunk"));
    }
  } catch (thrown) {
    if (reply.controller.signal.aborted) note = "stopped";
    else [error, answer.error] = [thrown, causeOf(thrown)];
  }
  clearInterval(saving);
  removeEventListener("pagehide", save);
  running.delete(id);
  answer.note = note;
  save();
  return { answer, error };
}

/** Removes the question's answers that hold nothing, if it has another. If the one shown goes, `shownBefore` returns.
 * @param {Conversation} conversation @param {Message} question @param {string} shownBefore @returns {boolean} Whether it went. */
export function dropEmptyAnswers(conversation, question, shownBefore) {
  const answers = conversation.children(question.id).filter(({ role }) => role === "assistant");
  const empty = answers.filter((each) => isEmpty(each) && conversation.children(each.id).length === 0);
  const dropped = empty.slice(0, answers.length - 1).map(({ id }) => id);
  const isShown = dropped.includes(conversation.chat.leaf);
  if (dropped.length > 0) update(conversation, isShown ? { leaf: shownBefore } : {}, [], dropped);
  return isShown;
}

/** How many of the path's oldest messages to leave out, or `undefined` if its last one is too long by itself.
 * @param {Message[]} path @param {string} model @param {number} context @returns {Promise<number | undefined>} */
export async function fewestToLeaveOut(path, model, context) {
  const tokens = (/** @type {number} */ start) =>
    countTokens(chatRequest(model, toRequestMessages(path.slice(start)))).catch((error) => {
      if (error.context) return error.context;
      throw error;
    });
  const starts = [...path.keys()].filter((index) => path[index].role === "user");
  let [low, high] = [0, starts.length - 1];
  if ((await tokens(starts[high])) >= context) return undefined;
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await tokens(starts[middle])) <= ROOMY * context) high = middle;
    else low = middle + 1;
  }
  return starts[low];
}

library.addEventListener("change", () => {
  for (const [id, { controller }] of running) if (!conversations.has(id)) controller.abort();
});

// The chat page: the conversation, and what the controls do to it.

/** @import { Turn } from "./view.js" */
import { fetchProps, Refusal, streamChat } from "./client.js";
import { chatRequest, dialog, ifPossible, keyField, restoreSettings, showDefaults } from "./settings.js";
import { TurnView } from "./view.js";

const STORED = "xingserve.chat.v1";
const RECONNECT_MS = 2000;
/** The page scrolls along with a reply while the reader is within this many pixels of the end. */
const FOLLOW_PIXELS = 60;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [list, scroller, send, stop, status] = ["turns", "scroller", "send", "stop", "status"].map(byId);
const message = /** @type {HTMLTextAreaElement} */ (byId("message"));

/** @type {Turn[]} */
let turns = ifPossible(() => JSON.parse(sessionStorage.getItem(STORED) ?? "[]")) ?? [];
/** @type {AbortController | undefined} */
let running;
let reconnection = 0;

async function connect() {
  clearTimeout(reconnection);
  try {
    const props = await fetchProps(keyField.value.trim());
    status.textContent = props.model_alias;
    showDefaults(props);
  } catch (error) {
    const needsKey = error instanceof Refusal && error.status === 401;
    status.textContent = needsKey ? "enter the API key under Settings" : /** @type {Error} */ (error).message;
    if (!needsKey) reconnection = setTimeout(connect, RECONNECT_MS);
  }
}

function save() {
  ifPossible(() => sessionStorage.setItem(STORED, JSON.stringify(turns)));
}

function drawAll() {
  list.replaceChildren();
  for (const turn of turns) new TurnView(turn, list).draw(false);
  scroller.scrollTop = scroller.scrollHeight;
}

/** @param {TurnView} view @param {boolean} isRunning */
function drawAndFollow(view, isRunning) {
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  view.draw(isRunning);
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

/** The messages so far. A turn that got no reply is left out, since it may have overflowed the context.
 * @returns {object[]} */
function history() {
  return turns
    .filter(({ answer, reasoning }) => answer || reasoning)
    .flatMap(({ question, answer, reasoning }) => [
      { role: "user", content: question },
      { role: "assistant", content: answer, reasoning_content: reasoning || undefined },
    ]);
}

/** @param {AbortController | undefined} controller */
function setRunning(controller) {
  running = controller;
  [send.hidden, stop.hidden] = [Boolean(running), !running];
}

/** @param {string} question */
async function ask(question) {
  const request = chatRequest([...history(), { role: "user", content: question }]);
  /** @type {Turn} */
  const turn = { question, reasoning: "", answer: "" };
  const [view, controller] = [new TurnView(turn, list), new AbortController()];
  turns.push(turn);
  setRunning(controller);
  view.draw(true);
  scroller.scrollTop = scroller.scrollHeight;
  let frame = 0;
  try {
    for await (const { choices, timings } of streamChat(request, keyField.value.trim(), controller.signal)) {
      turn.reasoning += choices[0]?.delta.reasoning_content ?? "";
      turn.answer += choices[0]?.delta.content ?? "";
      turn.timings = timings ?? turn.timings;
      if (choices[0]?.finish_reason === "length") turn.note = "reached the token limit";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => drawAndFollow(view, true));
    }
  } catch (error) {
    if (controller.signal.aborted) turn.note = "stopped";
    else turn.error = /** @type {Error} */ (error).message;
    if (error instanceof Refusal && error.status === 401) dialog.showModal();
  }
  cancelAnimationFrame(frame);
  drawAndFollow(view, false);
  setRunning(undefined);
  save();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight + 2}px`;
}

/** @param {Event} event */
function submit(event) {
  event.preventDefault();
  if (running || message.value.trim() === "") return;
  ask(message.value);
  message.value = "";
  fitMessage();
}

byId("composer").addEventListener("submit", submit);
message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  // While an input method is composing, Enter picks a character. Safari reports that only as key code 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key === "Enter" && !event.shiftKey && !isComposing) submit(event);
});
stop.addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => {
  running?.abort();
  turns = [];
  save();
  drawAll();
  message.focus();
});
list.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  if (target.className === "copy") {
    navigator.clipboard.writeText(target.closest("figure")?.querySelector("code")?.textContent ?? "");
    target.textContent = "Copied";
  } else if (!running) {
    const [{ question }] = turns.splice(-1);
    drawAll();
    ask(question);
  }
});
byId("open-settings").addEventListener("click", () => dialog.showModal());
dialog.addEventListener("close", connect);
addEventListener("pagehide", save);

restoreSettings();
drawAll();
connect();
message.focus();

// The shown chat's messages, and how full the context is.

/** @import { Message } from "./conversation.js" */
import { contextSize } from "./connection.js";
import { button, element, find, setChildren, setText } from "./dom.js";
import { update } from "./library.js";
import { MessageView } from "./message.js";
import { shown } from "./navigation.js";
import { running } from "./replies.js";

/** The page scrolls along with a reply while the reader is within this many pixels of the end. */
const FOLLOW_PIXELS = 60;

const [list, scroller] = [find("#turns", HTMLElement), find("#scroller", HTMLElement)];
const cut = element(
  "p",
  ["The turns above are left out: the model does not see them.", button("Include them", includeAll)],
  { className: "cut" },
);
/** @type {Map<string, MessageView>} */
let views = new Map();
let [follows, lastTop] = [true, 0];

function includeAll() {
  update(shown, { leftOut: 0 });
}

/** @param {Message} version @param {string} label Of the button that was pressed, whose twin takes the focus. */
function showVersion(version, label) {
  update(shown, { leaf: shown.leafUnder(version.id) });
  follows = false;
  [...(views.get(version.id)?.switcher.querySelectorAll("button") ?? [])]
    .find(({ ariaLabel }) => ariaLabel === label)
    ?.focus();
}

/** @param {boolean} [redrawsAll] */
export function drawTranscript(redrawsAll = false) {
  const [path, reply, former] = [shown.path(), running.get(shown.chat.id), views];
  const all = [...shown.messages.values()].sort((a, b) => a.created - b.created);
  const [byParent, leftOut] = [Map.groupBy(all, ({ parent }) => parent), shown.leftOutOf(path)];
  views = new Map(path.map((each) => [each.id, former.get(each.id) ?? new MessageView(each, showVersion)]));
  // The newest answers are rendered first, since they are the ones in sight.
  for (const [index, view] of [...[...views.values()].entries()].reverse()) {
    const message = path[index];
    const isStale = redrawsAll || !former.has(message.id) || view.message !== message || view.root.ariaBusy === "true";
    view.message = message;
    view.place({ versions: byParent.get(message.parent) ?? [], isLeftOut: index < leftOut, isChatBusy: !!reply });
    if (isStale) view.draw(reply?.answer === message ? reply : undefined);
  }
  const roots = [...views.values()].map(({ root }) => root);
  setChildren(list, leftOut > 0 ? roots.toSpliced(leftOut, 0, cut) : roots);
  drawContext();
}

export function drawStream() {
  const reply = running.get(shown.chat.id);
  if (reply) views.get(reply.answer.id)?.draw(reply);
  drawContext();
}

function drawContext() {
  const timings = [...views.values()].findLast(({ message }) => message.timings)?.message.timings;
  const [used, size] = [timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0, contextSize()];
  find("#context", HTMLElement).style.visibility = size ? "" : "hidden";
  find("#context meter", HTMLMeterElement).value = size ? used / size : 0;
  setText(find("#context span", HTMLElement), `Context: ${used} of ${size ?? 0} tokens`);
}

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// Only scrolling up ends the following. A growing message box or answer also moves the end out of sight.
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  follows = scroller.scrollTop < lastTop ? follows && isAtEnd : follows || isAtEnd;
  lastTop = scroller.scrollTop;
});
// A fast stream would pull a slow wheel back before it had left the end.
scroller.addEventListener("wheel", ({ deltaY }) => {
  if (deltaY < 0 && scroller.scrollTop > 0) follows = false;
});
// What a reader unfolds should stay where it is.
list.addEventListener("click", ({ target }) => {
  if (target instanceof Element && target.closest("summary") && !running.has(shown.chat.id)) follows = false;
});
const sizes = new ResizeObserver(() => follows && scrollToEnd());
for (const part of [list, scroller]) sizes.observe(part);

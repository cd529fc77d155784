// Makes and finds elements.

/** @template {keyof HTMLElementTagNameMap} Name
 * @param {Name} name @param {(Node | string)[]} [children] @param {Partial<HTMLElementTagNameMap[Name]>} [properties]
 * @returns {HTMLElementTagNameMap[Name]} */
export function element(name, children = [], properties = {}) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

/** @param {string} text @param {(button: HTMLButtonElement) => void} act @param {Partial<HTMLButtonElement>} [properties]
 * @returns {HTMLButtonElement} */
export function button(text, act, properties = {}) {
  const made = element("button", [text], { type: "button", ...properties });
  made.addEventListener("click", () => act(made));
  return made;
}

/** @template {HTMLElement} Kind @param {string} selector @param {new () => Kind} _kind @returns {Kind} */
export function find(selector, _kind) {
  return /** @type {Kind} */ (document.querySelector(selector));
}

/** Moves only the children that are out of place, since moving an element takes its focus and selection away.
 * @param {Element} parent @param {Element[]} children */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** @param {Node} node @param {string} text */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** While an input method is composing, its keys pick a character. Safari reports that only as key code 229.
 * @param {KeyboardEvent} event @returns {boolean} */
export function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

/** On a touch screen Enter makes a new line, since its keyboard has no Shift+Enter.
 * @param {KeyboardEvent} event @returns {boolean} */
export function isSendKey(event) {
  const isPlainSend = !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
  return event.key === "Enter" && !isComposing(event) && (isPlainSend || event.ctrlKey || event.metaKey);
}

// Builds elements from the server's rendering of Markdown. Text only ever becomes a text node.

import { copy } from "./clipboard.js";
import { button, element } from "./dom.js";

/**
 * @typedef {string | [string, Record<string, string>] | null} Part A text, the start of an element, or its end.
 * @typedef {{start: number, parts: Part[]}} Block `start` is where its first line begins in the text.
 */

const MATHML = "http://www.w3.org/1998/Math/MathML";
const NAMES = /^(p|h[2-6]|blockquote|pre|code|span|ol|ul|li|table|tr|th|td|em|strong|del|a|br|hr|m[a-z]+)$/;
const REFUSED_ATTRIBUTES = /^(on|id$|name$|src|xmlns)/i;

/** @param {string} name @param {Record<string, string>} attributes @returns {HTMLElement | MathMLElement} */
function make(name, attributes) {
  const known = NAMES.test(name) ? name : "span";
  const made = known.startsWith("m") ? document.createElementNS(MATHML, known) : document.createElement(known);
  for (const [key, value] of Object.entries(attributes)) {
    // The page's security policy forbids the style attribute, and allows its property.
    if (key === "style") made.style.cssText = value;
    else if (key === "href" ? /^(https?|mailto):/i.test(value) : !REFUSED_ATTRIBUTES.test(key)) {
      made.setAttribute(key, value);
    }
  }
  if (made instanceof HTMLAnchorElement) Object.assign(made, { target: "_blank", rel: "noreferrer" });
  return made;
}

/** @param {HTMLPreElement} code @returns {HTMLElement} */
function withCaption(code) {
  const copyCode = button("Copy", (self) => copy(self.closest("figure")?.lastChild?.textContent ?? "", self));
  return element("figure", [element("figcaption", [element("span", [code.dataset.language ?? ""]), copyCode]), code]);
}

/** @param {Block} block @returns {Element} */
export function build({ parts }) {
  /** @type {Element[]} */
  const open = [element("div", [], { dir: "auto" })];
  for (const part of parts) {
    const parent = open[open.length - 1];
    if (part === null) open.pop();
    else if (typeof part === "string") parent.append(part);
    else {
      const made = make(...part);
      parent.append(made instanceof HTMLPreElement ? withCaption(made) : made);
      open.push(made);
    }
  }
  return open[0];
}

/** Makes `old` equal to `fresh` with few changes, so that a selection, a scrollbar or a click in it survives.
 * @param {ChildNode} old @param {ChildNode} fresh */
export function morph(old, fresh) {
  if (old.isEqualNode(fresh) || (old instanceof HTMLButtonElement && fresh instanceof HTMLButtonElement)) return;
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    old.appendData(fresh.data.slice(old.length));
  } else if (old.cloneNode().isEqualNode(fresh.cloneNode())) {
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    for (const extra of olds.slice(freshes.length)) extra.remove();
    for (const [index, child] of freshes.entries()) {
      if (index < olds.length) morph(olds[index], child);
      else old.appendChild(child);
    }
  } else old.replaceWith(fresh);
}

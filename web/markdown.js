// The Markdown that models write, built as DOM nodes. Text only ever becomes text nodes, so nothing
// needs escaping. An image becomes a link, since loading its URL could leak the conversation.

const MAX_NESTING = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ *(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// A span's length is bounded, so that unmatched markers cannot take quadratic time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,999})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})\)/,
    /(?<address>https?:\/\/[\w\-.~:/?#@!$&+,;=%]*[\w/=])/,
    /\*\*(?<strong>\S.{0,999}?)(?<=\S)\*\*(?!\*)/,
    /~~(?<struck>\S.{0,999}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?<emphasis>[^\s*_].{0,999}?)(?<=[^\s*_])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {(Node | string)[]} [children]
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

/** @param {string} text @returns {HTMLElement[]} */
export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

/** Each block parser below takes its block's lines off the front of `lines`.
 * @param {string[]} lines @param {number} depth @returns {HTMLElement[]} */
function blocks(lines, depth) {
  if (depth > MAX_NESTING) return [element("p", [lines.join("\n")])];
  const made = [];
  while (lines.length > 0) {
    if (lines[0].trim() === "") lines.shift();
    else made.push(block(lines, depth));
  }
  return made;
}

/** @param {string[]} lines @param {number} depth @returns {HTMLElement} */
function block(lines, depth) {
  const [fence, heading, item] = [FENCE, HEADING, ITEM].map((pattern) => pattern.exec(lines[0]));
  if (fence) return codeBlock(lines, fence);
  if (heading) {
    lines.shift();
    const tag = /** @type {"h2"} */ (`h${Math.min(heading[1].length + 1, 6)}`);
    return element(tag, spans(heading[2]));
  }
  if (RULE.test(lines[0])) {
    lines.shift();
    return element("hr");
  }
  if (QUOTE.test(lines[0])) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", blocks(quoted, depth + 1));
  }
  if (item) return list(lines, item[1], depth);
  if (startsTable(lines, 0)) return table(lines);
  const goesOn = (/** @type {string} */ line, /** @type {number} */ index) =>
    line.trim() !== "" &&
    !startsTable(lines, index) &&
    ![FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
  return element("p", spans(takeWhile(lines, goesOn).join("\n")), { dir: "auto" });
}

/** @param {string[]} lines @param {(line: string, index: number) => boolean} belongs @returns {string[]} */
function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

/** @param {string} line @returns {number} */
function indentation(line) {
  return line.search(/[^ ]|$/);
}

/** @param {string[]} lines @param {number} columns @returns {string[]} */
function outdent(lines, columns) {
  return lines.map((line) => line.slice(Math.min(columns, indentation(line))));
}

/** A code block whose closing fence has not arrived runs to the end of the text.
 * @param {string[]} lines @param {string[]} opening @returns {HTMLElement} */
function codeBlock(lines, [, indent, fence, language]) {
  lines.shift();
  const code = takeWhile(lines, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  lines.shift();
  // Browsers have a clipboard only on localhost and over HTTPS.
  const copy = element("button", ["Copy"], { className: "copy", hidden: !navigator.clipboard });
  return element("figure", [
    element("figcaption", [element("span", [language]), copy]),
    element("pre", [element("code", [outdent(code, indent.length).join("\n")])]),
  ]);
}

/** @param {string[]} lines @param {string | undefined} start @param {number} depth @returns {HTMLElement} */
function list(lines, start, depth) {
  const made = start ? element("ol", [], { start: Number(start) }) : element("ul");
  for (let item = ITEM.exec(lines[0]); item && !item[1] === !start; item = ITEM.exec(lines[0] ?? "")) {
    const [first] = lines.splice(0, 1);
    const rest = takeWhile(lines, (line) => line.trim() === "" || indentation(line) > indentation(first));
    const width = item[0].length;
    made.append(element("li", blocks([first.slice(width), ...outdent(rest, width)], depth + 1)));
  }
  return made;
}

/** @param {string[]} lines @param {number} index @returns {boolean} */
function startsTable(lines, index) {
  return lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");
}

/** @param {string[]} lines @returns {HTMLElement} */
function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (/** @type {string} */ line, /** @type {"th" | "td"} */ tag) => {
    const cells = line
      .trim()
      .replace(/^\||(?<!\\)\|$/g, "")
      .split(/(?<!\\)\|/);
    return element(
      "tr",
      cells.map((cell) => element(tag, spans(cell.trim()))),
    );
  };
  return element("table", [row(head, "th"), ...body.map((line) => row(line, "td"))]);
}

/** @param {string} text @returns {(Node | string)[]} */
function spans(text) {
  const made = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    made.push(text.slice(end, match.index), span(match.groups ?? {}) ?? match[0]);
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

/** @param {Record<string, string | undefined>} groups @returns {Node | string | undefined} */
function span({ escaped, code, label, target, address, strong, struck, emphasis }) {
  if (code) return element("code", [code]);
  if (strong) return element("strong", spans(strong));
  if (struck) return element("del", spans(struck));
  if (emphasis) return element("em", spans(emphasis));
  const href = target ?? address;
  if (href && /^(https?:\/\/|mailto:)/i.test(href)) {
    return element("a", label ? spans(label) : [href], { href, target: "_blank", rel: "noreferrer" });
  }
  return escaped;
}

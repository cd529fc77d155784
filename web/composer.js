// The message box and its attached files, which are the shown chat's draft.

/** @import { Attachment } from "./conversation.js" */
/** @import { Draft } from "./drafts.js" */
import { button, find } from "./dom.js";
import { getDraft, setDraft } from "./drafts.js";
import { boxOf, shown } from "./navigation.js";
import { causeOf, dismiss, notify } from "./notices.js";

const MAX_FILE_BYTES = 1 << 20;

export const box = find("#message", HTMLTextAreaElement);
const chooser = find("#attach-file", HTMLInputElement);
/** @type {Attachment[]} */
let files = [];

/** @returns {Draft | undefined} */
export function peekDraft() {
  return box.value.trim() || files.length > 0 ? { text: box.value, files } : undefined;
}

/** @param {HTMLTextAreaElement} field */
export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + 2}px`;
}

function save() {
  setDraft(boxOf(shown), peekDraft());
  fitHeight(box);
}

/** @param {Attachment[]} attached */
function showFiles(attached) {
  files = attached;
  const chip = (/** @type {Attachment} */ file) => {
    const detach = () => {
      showFiles(files.filter((each) => each !== file));
      save();
      box.focus();
    };
    return button(`${file.name} ×`, detach, { ariaLabel: `Remove ${file.name}` });
  };
  find("#attached", HTMLElement).replaceChildren(...files.map(chip));
}

/** @param {Draft} [draft] */
export function showDraft(draft) {
  box.value = draft?.text ?? "";
  showFiles(draft?.files ?? []);
  fitHeight(box);
}

export function restoreDraft() {
  showDraft(getDraft(boxOf(shown)));
}

/** Puts a draft in front of whatever the box holds by now. @param {Draft} draft */
export function giveBack(draft) {
  showDraft({ text: [draft.text, box.value].filter(Boolean).join("\n\n"), files: [...draft.files, ...files] });
  save();
}

/** @param {File} file @returns {Promise<Attachment>} */
async function read(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`it is larger than ${MAX_FILE_BYTES >> 20} MiB`);
  // Unlike `file.text()`, this follows a byte order mark.
  const reader = new FileReader();
  reader.readAsText(file);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  if (typeof reader.result !== "string") throw new Error("it cannot be read");
  if (reader.result.includes("\0") || reader.result.includes("\ufffd")) throw new Error("it is not text in UTF-8");
  return { name: file.name, text: reader.result.replaceAll("\r\n", "\n") };
}

/** @param {File[]} chosen */
async function attach(chosen) {
  for (const file of chosen) {
    try {
      const attachment = await read(file);
      showFiles([...files, attachment]);
      dismiss(`file ${file.name}`);
    } catch (error) {
      notify(`file ${file.name}`, `${file.name} is not attached: ${causeOf(error)}.`);
    }
  }
  save();
  box.focus();
}

box.addEventListener("input", save);
find("#attach", HTMLElement).addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...(chooser.files ?? [])]);
  chooser.value = "";
});
// A browser would otherwise leave the page to show a dropped file.
for (const kind of /** @type {const} */ (["dragover", "drop"])) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    if (kind === "drop") attach([...event.dataTransfer.files]);
  });
}

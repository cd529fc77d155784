// The settings that are numbers, and how what is typed for them is read.

/** @typedef {{isWhole?: boolean, least?: number, most?: number, placeholder?: string}} Rule */

const MOST_WHOLE = 2 ** 31 - 1;
const FRACTION = { least: 0, most: 1 };

/** @type {Record<string, Rule>} */
export const NUMBERS = {
  max_tokens: { isWhole: true, least: 1, most: MOST_WHOLE, placeholder: "no limit" },
  temperature: { least: 0 },
  top_n_sigma: {},
  top_k: { isWhole: true, least: -1, most: MOST_WHOLE },
  top_p: FRACTION,
  min_p: FRACTION,
  repeat_penalty: { least: 0.01 },
  presence_penalty: {},
  dry_multiplier: { least: 0 },
  xtc_probability: FRACTION,
  seed: { isWhole: true, placeholder: "random" },
};

/** The result stays text, since a JavaScript number would round a seed.
 * @param {string} name @param {string} typed @returns {{json?: string, problem?: string}} */
export function readNumber(name, typed) {
  const { isWhole, least = Number.NEGATIVE_INFINITY, most = Number.POSITIVE_INFINITY } = NUMBERS[name];
  // NFKC reads the full-width digits of an input method.
  const text = typed.normalize("NFKC").trim().replace("。", ".");
  if (text === "") return {};
  if (name === "seed") {
    const isSeed = /^(-1|\d+)$/.test(text) && BigInt(text) < 2n ** 64n;
    return isSeed ? { json: String(BigInt(text)) } : { problem: "Enter a whole number from 0 to 2⁶⁴ − 1." };
  }
  // In a whole number, a comma or a point may stand between thousands.
  const form = isWhole ? /^-?\d+(e\d+)?$/i : /^[+-]?\d*[.,]?\d*(e[+-]?\d+)?$/i;
  const value = form.test(text) ? Number(text.replace(",", ".")) : Number.NaN;
  if (!Number.isFinite(value))
    return { problem: isWhole ? "Enter a whole number, in digits only." : "Enter a number." };
  if (value < least) return { problem: `The least is ${least}.` };
  if (value > most) return { problem: `The most is ${most}.` };
  return { json: String(value) };
}

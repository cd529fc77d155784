// Watches the server: whether it answers and takes the key, its models, and their defaults.

/** @import { Defaults } from "./client.js" */
import { checkHealth, fetchDefaults, fetchModels, Refusal } from "./client.js";
import { element, find } from "./dom.js";
import { causeOf, dismiss, notify } from "./notices.js";
import { keyField, openSettings, showDefaults, showProblem } from "./settings.js";

const [CHECK_EVERY_MS, PATIENCE_MS, TYPING_PAUSE_MS] = [2000, 15_000, 300];

export const picker = find("#model", HTMLSelectElement);
const status = find("#status", HTMLElement);
/** Fires "change" when the server has come or gone, or its defaults have arrived. */
export const connection = new EventTarget();

/** @type {string[]} */
let models = [];
/** @type {Defaults | undefined} */
let defaults;
/** Empty if all is well. @type {Error | "" | undefined} */
let problem;
let [wanted, timer, checks] = ["", 0, 0];

/** A chat's model is never swapped for another in silence, unless the server has only one. @returns {string} */
export function currentModel() {
  return models.length === 1 || !wanted ? (models[0] ?? "") : wanted;
}

/** @returns {number | undefined} */
export function contextSize() {
  return defaults?.n_ctx;
}

/** @param {string} model */
export async function showModel(model) {
  wanted = model;
  const current = currentModel();
  const missing = models.includes(current) ? [] : [element("option", [`${current} (not offered)`], { value: current })];
  picker.replaceChildren(...missing, ...models.map((value) => element("option", [value], { value })));
  [picker.value, picker.hidden] = [current, models.length < 2];
  const fault = problem instanceof Refusal ? (problem.status === 401 ? "locked" : "not ready") : "offline";
  status.textContent = problem ? fault : picker.hidden ? current : "";
  status.className = problem ? "error" : "";
  const fetched = problem === "" ? await fetchDefaults(current).catch(() => undefined) : defaults;
  if (current !== currentModel()) return;
  defaults = fetched;
  showDefaults(defaults?.params);
  connection.dispatchEvent(new Event("change"));
}

/** @param {boolean} isFull Whether to ask for the models again, which also tries the key. */
export async function check(isFull) {
  clearTimeout(timer);
  const [turn, signal, before] = [++checks, AbortSignal.timeout(PATIENCE_MS), problem];
  const asks = isFull || problem !== "";
  const found = await (asks ? fetchModels(signal) : checkHealth(signal)).catch((error) => error);
  if (turn !== checks) return;
  if (Array.isArray(found)) models = found;
  problem = found instanceof Error ? found : "";
  const needsKey = problem instanceof Refusal && problem.status === 401;
  if (!needsKey) timer = setTimeout(check, CHECK_EVERY_MS, false);
  if (!isFull && causeOf(problem) === causeOf(before)) return;
  showProblem(keyField, needsKey ? causeOf(problem) : "");
  if (problem) notify("server", causeOf(problem), needsKey ? { "Enter a key": openSettings } : {});
  else if (models.length === 0) notify("server", "This server has no model that can chat.");
  else dismiss("server");
  await showModel(wanted);
}

keyField.addEventListener("input", () => {
  clearTimeout(timer);
  checks++;
  timer = setTimeout(check, TYPING_PAUSE_MS, true);
});

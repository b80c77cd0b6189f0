// The controls under the message box, and the fields of a request that they give. An empty one shows its default.
import { byId } from "./dom.js";

const SAMPLING_FIELDS = ["temperature", "top_p", "top_k", "min_p"];
const GREEDY_MAX_TOKENS = 512; // a greedy reply can loop for ever

// Unless the model or the server names a way to sample, the page is greedy, as the terminal is.
function isGreedy(card) {
  return card !== null && !SAMPLING_FIELDS.some((field) => field in (card.sampling_defaults ?? {}));
}

export function requestOptions(card) {
  const options = {};
  if (byId("temperature").value) options.temperature = byId("temperature").valueAsNumber;
  else if (isGreedy(card)) options.temperature = 0;
  if (byId("max-tokens").value) options.max_tokens = byId("max-tokens").valueAsNumber;
  else if (isGreedy(card)) options.max_tokens = GREEDY_MAX_TOKENS;
  return options;
}

export function showOptions(card) {
  if (!card) return;
  byId("temperature").placeholder = isGreedy(card) ? 0 : (card.sampling_defaults.temperature ?? 1);
  byId("max-tokens").placeholder = isGreedy(card) ? GREEDY_MAX_TOKENS : "any";
  byId("attach").hidden = !card.vision;
  byId("race").disabled = card.drafter === null;
  byId("no-drafter").hidden = card.drafter !== null;
  if (card.drafter === null) byId("race").checked = false;
}

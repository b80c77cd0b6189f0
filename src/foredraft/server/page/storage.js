// Keeps the conversation and the controls in the tab, across a reload. The API key is never stored.
import { byId } from "./dom.js";

const ITEM = "foredraft-chat-1"; // the number changes with the shape of a record
const CONTROLS = {
  message: "value",
  system: "value",
  temperature: "value",
  "max-tokens": "value",
  race: "checked",
  "show-rejected": "checked",
};

// Returns whether it is kept: a browser may forbid storage, and gives a tab only a few megabytes.
export function store(turnRecords) {
  const controls = Object.fromEntries(Object.entries(CONTROLS).map(([id, property]) => [id, byId(id)[property]]));
  try {
    sessionStorage.removeItem(ITEM); // so that an older state never comes back in place of one that does not fit
    sessionStorage.setItem(ITEM, JSON.stringify({ controls, turnRecords }));
    return true;
  } catch {
    return false;
  }
}

// Sets the controls, and returns the turns' records.
export function restore() {
  let stored = null;
  try {
    stored = JSON.parse(sessionStorage.getItem(ITEM));
  } catch {
    return [];
  }
  if (!stored) return [];
  for (const [id, property] of Object.entries(CONTROLS)) byId(id)[property] = stored.controls[id] ?? "";
  return stored.turnRecords;
}

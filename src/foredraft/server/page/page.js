// The conversation, and what each control does to it.
import { Api } from "./api.js";
import { Attachments } from "./attachments.js";
import { Connection } from "./connection.js";
import { byId, followGrowth } from "./dom.js";
import { RELOADED } from "./failures.js";
import { requestOptions, showOptions } from "./options.js";
import { restore, store } from "./storage.js";
import { Turn } from "./turn.js";

const log = byId("log");
const message = byId("message");
const api = new Api();
const attachments = new Attachments();
const connection = new Connection(api, () => showOptions(connection.card));
const turns = restore().map((record) => Turn.restored(log, record));
let running = null; // the AbortController of the turn under way

function save() {
  byId("not-kept").hidden = store(turns.map((turn) => turn.record)) || !turns.length;
}

// Stop appears beside Send and never in its place, so the second click of a double click cannot land on the other.
function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = String(Boolean(running));
  byId("reset").disabled = Boolean(running);
}

async function ask({ question, images }) {
  const system = byId("system").value.trim();
  const history = turns.flatMap((turn) => turn.messages);
  const race = byId("race").checked;
  const turn = Turn.asking(log, { question, images });
  turns.push(turn);
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  save();

  const { signal } = running;
  connection.takeKey();
  await connection.refresh(signal); // the server may be another by now, with other defaults or no drafter
  const { card } = connection;
  await turn.run(api, { system, history, options: requestOptions(card), race, card, signal });

  setRunning(null);
  if (!turn.answered) {
    message.value ||= question;
    if (!attachments.images.length) attachments.images = images;
  }
  save();
  if (connection.locked) byId("key").focus();
  if (turn.record.failure) connection.refresh();
}

async function send() {
  await attachments.whenRead();
  const question = message.value;
  const { images } = attachments;
  if (running || !(question.trim() || images.length)) return;
  const last = turns.at(-1);
  if (last && !last.answered && last.record.question === question) turns.pop().remove();
  message.value = "";
  attachments.images = [];
  ask({ question, images });
}

function retry() {
  if (!byId("ask").reportValidity()) return;
  const last = turns.pop();
  last.remove();
  if (message.value === last.record.question) message.value = "";
  attachments.images = attachments.images.filter((image) => !last.record.images.includes(image));
  ask(last.record);
}

function newChat() {
  for (const turn of turns.splice(0)) turn.remove();
  save();
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  message.focus();
  send();
});
// Pressing a button would take the focus from the box for a moment, in which a phone closes its keyboard.
for (const id of ["send", "stop"]) byId(id).addEventListener("mousedown", (event) => event.preventDefault());
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  message.focus();
  running?.abort();
});
byId("reset").addEventListener("click", () => {
  message.focus();
  newChat();
});
log.addEventListener("click", ({ target }) => {
  if (!target.matches(".remedy")) return;
  message.focus();
  if (target.value === "retry") retry();
  else newChat();
});
// Leaving breaks the stream while the page still runs, which must not be taken for the server's death.
window.addEventListener("beforeunload", () => running?.abort(RELOADED));
// A phone may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", save);
window.addEventListener("pagehide", save);

followGrowth(log);
log.scrollTop = log.scrollHeight;
connection.watch();

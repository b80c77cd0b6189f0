// Text from the user or the model reaches the page only through textContent.
const byId = (id) => document.getElementById(id);
const log = byId("log");
const RETRY_MS = 2000;

let history = [];
let running = null; // the AbortController of the turn under way

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(element);
  return element;
}

// Keeps the newest text in view, unless the reader has scrolled away. Measuring lays the page out, so it is done once a frame.
let knownHeight = 0;
let measuring = false;
new MutationObserver(() => {
  if (measuring) return;
  measuring = true;
  requestAnimationFrame(() => {
    if (knownHeight - log.scrollTop - log.clientHeight < 60) log.scrollTop = log.scrollHeight;
    knownHeight = log.scrollHeight;
    measuring = false;
  });
}).observe(log, { childList: true, subtree: true });

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(response.status === 401 ? "Enter this server's API key." : body?.error?.message ?? response.statusText);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const parts = (held + value).split("\n\n");
    held = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

class Lane {
  constructor(parent, speculate) {
    const section = byId("lane").content.firstElementChild.cloneNode(true);
    section.classList.add(speculate ? "drafted" : "plain");
    section.querySelector("h2").textContent = speculate ? "Drafted" : "Plain";
    parent.append(section);
    this.speculate = speculate;
    this.figures = section.querySelector(".figures");
    this.figures.textContent = "waiting";
    this.text = section.querySelector(".text");
    this.content = "";
    this.tokens = [];
    this.steps = -1; // the pass that gives the first token is not counted
  }

  get speed() {
    return (this.tokens.length - 1) / ((this.lastAt - this.firstAt) / 1000);
  }

  async run(request, signal) {
    const extra = { speculate: this.speculate, stream: true, stream_options: { include_drafts: true }, return_token_ids: true };
    const body = JSON.stringify({ ...request, ...extra });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      this.show(event.choices[0]);
    }
  }

  show({ delta, draft, token_ids: tokens, finish_reason: finishReason }) {
    this.lastAt = performance.now();
    this.firstAt ??= this.lastAt;
    this.content += delta.content ?? "";
    this.tokens.push(...tokens);
    this.steps += 1;
    if (draft.accepted_text) add(this.text, "span", "accepted", draft.accepted_text);
    if (draft.rejected_text) add(this.text, "del", "rejected", draft.rejected_text);
    if (draft.own_text) add(this.text, "span", "own", draft.own_text);
    const facts = [`${this.tokens.length} token${this.tokens.length === 1 ? "" : "s"}`];
    if (Number.isFinite(this.speed)) facts.push(`${this.speed.toFixed(1)} tokens/s`);
    if (this.steps) facts.push(`accept length ${((this.tokens.length - 1) / this.steps).toFixed(2)}`);
    if (finishReason === "length") facts.push("cut off");
    this.figures.textContent = facts.join(" · ");
  }
}

function verdict(drafted, plain) {
  const sameness = drafted.tokens.join() === plain.tokens.join() ? "The same tokens" : "Other tokens";
  const ratio = drafted.speed / plain.speed;
  return Number.isFinite(ratio) ? `${sameness}, at ${ratio.toFixed(2)} times the speed.` : `${sameness}.`;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("reset").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function ask(question) {
  const request = {
    messages: [...history, { role: "user", content: question }],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  add(log, "p", "question", question);
  const row = add(log, "div", "lanes");
  const lanes = (byId("race").checked ? [true, false] : [true]).map((speculate) => new Lane(row, speculate));
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    // One after the other: in one batch they would share their steps, and neither would show its own speed.
    for (const lane of lanes) await lane.run(request, running.signal);
    if (lanes.length > 1) add(log, "p", "verdict", verdict(...lanes));
  } catch (error) {
    if (error.name !== "AbortError") add(log, "p", "error", error.message).setAttribute("role", "alert");
    for (const lane of lanes) if (!lane.tokens.length) lane.figures.textContent = "no reply";
  }
  setRunning(null);
  if (lanes[0].tokens.length) history = [...request.messages, { role: "assistant", content: lanes[0].content }];
  else byId("message").value ||= question;
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("status").textContent = `${model.id} · drafter: ${model.drafter ?? "none"}`;
  } catch (error) {
    byId("status").textContent = error.message;
    if (byId("unlock").hidden) setTimeout(connect, RETRY_MS);
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("message").value;
  if (running || !question.trim()) return;
  byId("message").value = "";
  ask(question);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("reset").addEventListener("click", () => {
  history = [];
  log.replaceChildren();
});
connect();

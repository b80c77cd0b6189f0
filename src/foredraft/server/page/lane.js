// One reply, drafted or plain, with its text coloured by where each piece came from.
import { add, addTemplate, setText } from "./dom.js";
import { Markdown } from "./markdown/blocks.js";
import { MarkedText } from "./marked.js";

const PIECE_KINDS = ["accepted", "rejected", "own"]; // in the order of a step
const ENDINGS = { length: "cut off", stopped: "stopped", interrupted: "interrupted", skipped: "not run" };

// A record is all that a lane shows, as plain data that outlives a reload.
export function newLaneRecord(speculate) {
  return { speculate, pieces: [], content: "", numTokens: 0, numSteps: 0, numDrafted: 0, seconds: 0, ending: null };
}

// The pass that gives the first token is the prompt's, so neither figure counts it.
export const speedOf = (record) => (record.numTokens - 1) / record.seconds;
const acceptLengthOf = (record) => (record.numTokens - 1) / (record.numSteps - 1);

export class Lane {
  tokens = [];
  #figures;
  #fold;
  #views; // of the reasoning and of the content
  #unparted = new MarkedText(); // what the steps wrote, until the server says which of the two it is
  #firstAt;

  constructor(parent, record) {
    this.record = record;
    const section = addTemplate(parent, "lane");
    section.classList.add(record.speculate ? "drafted" : "plain");
    section.querySelector("h2").textContent = record.speculate ? "Drafted" : "Plain";
    this.#figures = section.querySelector(".figures");
    this.#fold = section.querySelector(".reasoning");
    this.#views = {
      reasoning: new Markdown(section.querySelector(".thoughts")),
      content: new Markdown(section.querySelector(".text")),
    };
    for (const piece of record.pieces) this.#show(...piece);
    this.#showState();
  }

  async run(api, request, signal) {
    for await (const step of api.chat({ ...request, speculate: this.record.speculate }, signal)) this.#take(step);
  }

  // A reply that is already whole stays so.
  end(ending) {
    this.record.ending ??= ending;
    this.#showState();
  }

  #take({ delta, draft, token_ids: tokens, finish_reason: finishReason }) {
    const record = this.record;
    const now = performance.now();
    this.#firstAt ??= now;
    this.tokens.push(...tokens);
    record.seconds = (now - this.#firstAt) / 1000;
    record.content += delta.content ?? "";
    record.numTokens += tokens.length;
    record.numSteps += 1;
    record.numDrafted += draft.num_drafted;
    record.ending = finishReason;
    for (const kind of PIECE_KINDS) if (draft[`${kind}_text`]) this.#unparted.push(kind, draft[`${kind}_text`]);
    if (delta.reasoning) this.#keep("reasoning", delta.reasoning);
    if (delta.content || finishReason) this.#keep("content", delta.content ?? "");
    this.#showState();
  }

  #keep(part, partText) {
    for (const [kind, text] of this.#unparted.takeMatching(partText)) {
      this.record.pieces.push([kind, text, part]);
      this.#show(kind, text, part);
    }
  }

  #show(kind, text, part = "content") {
    if (part === "reasoning") this.#fold.hidden = false;
    this.#views[part].write(kind, text);
  }

  #showState() {
    const { content, ending } = this.record;
    if (ending) for (const view of Object.values(this.#views)) view.end();
    setText(this.#fold.querySelector("summary"), content || ending ? "Reasoning" : "Thinking…");
    this.#showFigures();
  }

  #showFigures() {
    const { numTokens, numSteps, seconds, ending } = this.record;
    const facts = [];
    if (numTokens) facts.push(`${numTokens} token${numTokens === 1 ? "" : "s"}`);
    else if (ending !== "skipped") facts.push(ending ? "no reply" : "waiting");
    if (seconds) facts.push(`${speedOf(this.record).toFixed(1)} tokens/s`);
    if (numSteps > 1) facts.push(`accept length ${acceptLengthOf(this.record).toFixed(2)}`);
    this.#figures.textContent = facts.join(" · ");
    if (ending in ENDINGS) {
      if (facts.length) this.#figures.append(" · ");
      add(this.#figures, "strong", "ending", ENDINGS[ending]);
    }
  }
}

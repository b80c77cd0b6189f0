// A question, the lanes that answer it, and what came of them.
import { addImage } from "./attachments.js";
import { add } from "./dom.js";
import { CONTEXT_FILLED, RELOADED, explain } from "./failures.js";
import { Lane, newLaneRecord } from "./lane.js";
import { NO_DRAFTER, STOPPED, judge } from "./verdict.js";

const REMEDY_LABELS = { retry: "Try again", "new-chat": "Start a new chat" };

export class Turn {
  #element;
  #row;
  #lanes;

  static asking(log, { question, images }) {
    return new Turn(log, { question, images, lanes: [], verdict: null, failure: null, over: false });
  }

  static restored(log, record) {
    const turn = new Turn(log, { images: [], ...record });
    if (!record.over) turn.#breakOff(RELOADED);
    turn.#finish();
    return turn;
  }

  constructor(log, record) {
    this.record = record;
    this.#element = add(log, "article", "turn");
    const question = add(this.#element, "p", "question");
    for (const image of record.images) addImage(question, image);
    question.append(record.question);
    this.#row = add(this.#element, "div", "lanes");
    this.#lanes = record.lanes.map((lane) => new Lane(this.#row, lane));
  }

  get answered() {
    return this.record.lanes[0]?.numTokens > 0;
  }

  // Its part of the history.
  get messages() {
    if (!this.answered) return [];
    return [this.#userMessage, { role: "assistant", content: this.record.lanes[0].content }];
  }

  get #userMessage() {
    const { question, images } = this.record;
    if (!images.length) return { role: "user", content: question };
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: question ? [...parts, { type: "text", text: question }] : parts };
  }

  remove() {
    this.#element.remove();
  }

  async run(api, { system, history, options, race, card, signal }) {
    const opening = system ? [{ role: "system", content: system }] : [];
    const request = { ...options, messages: [...opening, ...history, this.#userMessage] };
    const drafts = card?.drafter !== null;
    const racing = race && drafts;
    if (racing) request.seed = Math.floor(Math.random() * 2 ** 31); // so that sampled lanes agree too
    this.record.lanes = (racing ? [true, false] : [drafts]).map(newLaneRecord);
    this.#lanes = this.record.lanes.map((lane) => new Lane(this.#row, lane));
    try {
      // One after the other: in one batch they would share their steps, and neither would show its own speed.
      for (const lane of this.#lanes) await lane.run(api, request, signal);
      if (race) this.record.verdict = racing ? judge(...this.#lanes) : NO_DRAFTER;
      const { ending, numTokens } = this.record.lanes[0];
      if (ending === "length" && numTokens !== request.max_tokens) this.record.failure = CONTEXT_FILLED;
    } catch (error) {
      if (signal.reason === RELOADED) {
        this.#breakOff(RELOADED);
      } else if (signal.aborted) {
        this.#endLanes("stopped");
        if (racing) this.record.verdict = STOPPED;
      } else {
        this.#breakOff(explain(error, { hasHistory: history.length > 0, contextLength: card?.max_model_len }));
      }
    }
    this.#finish();
  }

  #breakOff(failure) {
    this.#endLanes("interrupted");
    this.record.failure = failure;
  }

  #endLanes(ending) {
    const [current, ...later] = this.#lanes.filter((lane) => !lane.record.ending);
    current?.end(ending);
    for (const lane of later) lane.end("skipped");
  }

  #finish() {
    const { verdict, failure } = this.record;
    this.record.over = true;
    if (verdict) add(this.#element, "p", verdict.won ? "verdict won" : "verdict", verdict.text);
    if (!failure) return;
    this.#row.hidden = !this.answered;
    const line = add(this.#element, "div", "failure");
    add(line, "p", "error", failure.text).setAttribute("role", "alert");
    if (failure.remedy) add(line, "button", "remedy", REMEDY_LABELS[failure.remedy]).value = failure.remedy;
  }
}

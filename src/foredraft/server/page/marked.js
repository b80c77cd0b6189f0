// Text in which every piece has a kind: accepted, own or rejected. It is read from the front, as it arrives.
import { add } from "./dom.js";

export class MarkedText {
  text = ""; // what is unread, without the rejected pieces
  #pieces = [];
  #next = 0;
  #passed = []; // rejected pieces among what was dropped

  push(kind, text) {
    this.#pieces.push([kind, text]);
    if (kind !== "rejected") this.text += text;
  }

  // The pieces of the next characters, with the rejected ones before, among and right after them.
  take(length) {
    return [...this.#passed.splice(0), ...this.#advance(length)];
  }

  drop(length) {
    for (const piece of this.#advance(length)) if (piece[0] === "rejected") this.#passed.push(piece);
  }

  // Returns the elements that it added.
  show(parent, length) {
    return this.take(length).map(([kind, text]) => add(parent, kind === "rejected" ? "del" : "span", kind, text));
  }

  // The pieces of `text`, which is what the server left of the unread text when it took out a thought's markers.
  takeMatching(text) {
    const start = this.text.startsWith(text) ? 0 : this.text.lastIndexOf(text);
    this.drop(start < 0 ? this.text.length : start);
    return start < 0 ? [["own", text]] : this.take(text.length);
  }

  #advance(length) {
    const pieces = [];
    this.text = this.text.slice(length);
    for (let left = length; this.#next < this.#pieces.length; this.#next += 1) {
      const [kind, text] = this.#pieces[this.#next];
      const size = kind === "rejected" ? 0 : text.length;
      if (size > left) {
        if (left) pieces.push([kind, text.slice(0, left)]);
        this.#pieces[this.#next] = [kind, text.slice(left)];
        break;
      }
      pieces.push([kind, text]);
      left -= size;
    }
    return pieces;
  }
}

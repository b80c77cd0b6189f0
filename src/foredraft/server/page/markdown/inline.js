// Emphasis, code and links within one line or cell.
//
// An opening mark is shown as text. When its closing mark comes, what lies between moves into a new element. So a node
// moves once, and a mark that is never closed stays as it was written.
import { add } from "../dom.js";

const TOKEN = /^(?:[^\n\\`*_~[\]!|]+|\\[\\`*_~|#]|`{1,16}|\*{1,16}|_{1,16}|~{1,16}|!\[|[^])/;
const MAY_GROW = /^[\\`*_~\]!]/;
const EMPHASIS = { "*": ["em"], _: ["em"], "**": ["strong"], "***": ["strong", "em"], "~~": ["s"] };
const INSIDE_A_WORD = /[a-z\d)\]\p{Script=Latin}\p{Script=Cyrillic}]/iu; // 2*3*4 and snake_case_names are no emphasis
const LONGEST_ADDRESS = 2000;
const ADDRESS = /^\]\(((?:[^\s()[\]]|\([^\s()[\]]*\))*)\)/;
const UNFINISHED_ADDRESS = /^\]\([^\s[\]]*$/;
const WEB_ADDRESS = /^https?:\/\//i;

export class Inline {
  #element;
  #endsAtPipe;
  #openings = []; // at most one for each mark, which bounds the nesting
  #before = " ";

  constructor(element, { endsAtPipe = false } = {}) {
    this.#element = element;
    this.#endsAtPipe = endsAtPipe;
  }

  // Returns the newline or the pipe that ended it, or null if more text must come first.
  read(source, ended) {
    while (source.text) {
      const [token] = source.text.match(TOKEN);
      if (!ended && token.length === source.text.length && MAY_GROW.test(token)) return null;
      const inCode = this.#openings.at(-1)?.mark.startsWith("`");
      if (token === "\n") {
        source.show(this.#element, 1);
        return token;
      }
      if (token === "|" && this.#endsAtPipe && !inCode) {
        source.drop(1);
        return token;
      }
      if (inCode) this.#readCode(source, token);
      else if (token === "]" && !ended && this.#awaitsAddress(source)) return null;
      else this.#readProse(source, token);
      this.#before = token.at(-1);
    }
    return null;
  }

  #readCode(source, token) {
    const opening = this.#openings.at(-1);
    if (token === opening.mark) this.#close(opening, ["code"], source, token.length);
    else source.show(this.#element, token.startsWith("\\") ? 1 : token.length);
  }

  #readProse(source, token) {
    if (token.startsWith("`") || token === "[") {
      this.#open(source, token);
    } else if (token === "]") {
      this.#readLinkEnd(source);
    } else if (/^[*_~]/.test(token)) {
      this.#readEmphasis(source, token);
    } else if (/^\\[^\\]/.test(token)) {
      source.drop(1);
      source.show(this.#element, 1);
    } else {
      source.show(this.#element, token.length);
    }
  }

  #readEmphasis(source, run) {
    const after = source.text[run.length] ?? " ";
    const opening = this.#openings.findLast(({ mark }) => (mark === "_" ? run === mark : run.startsWith(mark)));
    if (opening && /\S/.test(this.#before) && !(run === "_" && INSIDE_A_WORD.test(after))) {
      this.#close(opening, EMPHASIS[opening.mark], source, opening.mark.length);
    } else if (run in EMPHASIS && /\S/.test(after) && !INSIDE_A_WORD.test(this.#before)) {
      this.#open(source, run);
    } else {
      source.show(this.#element, run.length);
    }
  }

  #awaitsAddress({ text }) {
    return text.length < LONGEST_ADDRESS && !ADDRESS.test(text) && UNFINISHED_ADDRESS.test(text);
  }

  #readLinkEnd(source) {
    const opening = this.#openings.find(({ mark }) => mark === "[");
    const [written, address] = source.text.slice(0, LONGEST_ADDRESS).match(ADDRESS) ?? [];
    if (opening && WEB_ADDRESS.test(address ?? "")) {
      const link = this.#close(opening, ["a"], source, written.length);
      Object.assign(link, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
    } else {
      this.#forget("[");
      source.show(this.#element, 1);
    }
  }

  #open(source, mark) {
    this.#forget(mark);
    this.#openings.push({ mark, nodes: source.show(this.#element, mark.length) });
  }

  #forget(mark) {
    this.#openings = this.#openings.filter((opening) => opening.mark !== mark);
  }

  // Returns the innermost of the new elements.
  #close(opening, tags, source, closingLength) {
    const inside = [];
    for (let node = opening.nodes.at(-1).nextSibling; node; node = node.nextSibling) inside.push(node);
    for (const node of opening.nodes) if (!node.matches(".rejected")) node.remove();
    const wrapper = tags.reduce((parent, tag) => add(parent, tag, ""), this.#element);
    for (const node of inside) wrapper.append(node);
    this.#openings.length = this.#openings.indexOf(opening);
    source.drop(closingLength);
    return wrapper;
  }
}

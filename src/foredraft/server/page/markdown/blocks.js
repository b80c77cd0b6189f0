// Markdown, shown as it streams in: paragraphs, headings, lists, quotes, rules, tables and fenced code.
//
// A library's parser would lose which piece each character came from. This one only ever adds to the page, and looks a
// bounded way ahead, so a reply costs time in proportion to its length. HTML and images stay text.
import { add } from "../dom.js";
import { MarkedText } from "../marked.js";
import { Inline } from "./inline.js";
import { Table } from "./table.js";

const LOOKAHEAD = 1000;
const DEEPEST = 8;
const UNDECIDED = /^[ \t\r>#*+\-_\d.)`~]*$/;
const UNFINISHED_FENCE = /^[ \t>*+\-\d.)]*(?:```|~~~)[^\n]*$/;
const UNFINISHED_TABLE_HEAD = /^[ \t>*+\-\d.)]*\|[^\n]*(?:\n[ \r>|:-]*)?$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^([-*_])(?: *\1){2,}$/;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const ROW = /^ *\|/;

export class Markdown {
  #source = new MarkedText();
  #root;
  #containers = []; // the quotes and list items that are open, each with the pattern of a line that goes on in it
  #paragraph = null;
  #table = null;
  #fence = null;
  #line = null; // the reader of the rest of the line, once its beginning has said what it is

  constructor(root) {
    this.#root = root;
  }

  write(kind, text) {
    this.#source.push(kind, text);
    this.#read(false);
  }

  end() {
    this.#read(true);
    this.#source.show(this.#fence?.code ?? this.#paragraph ?? this.#root, 0);
  }

  get #parent() {
    return this.#containers.at(-1)?.element ?? this.#root;
  }

  #read(ended) {
    while (this.#source.text) {
      if (this.#line) {
        if (!this.#line.read(this.#source, ended)) return;
        this.#line = null;
      } else {
        const ahead = this.#source.text.slice(0, LOOKAHEAD);
        const isAll = ahead.length < LOOKAHEAD;
        if (isAll && !ended && this.#isUndecided(ahead)) return;
        this.#line = this.#beginLine(isAll && ended ? `${ahead}\n` : ahead);
      }
    }
  }

  #isUndecided(ahead) {
    return UNDECIDED.test(ahead) || UNFINISHED_FENCE.test(ahead) || UNFINISHED_TABLE_HEAD.test(ahead);
  }

  // Returns the reader of the line's text, or null if it has none.
  #beginLine(ahead) {
    const line = new LineStart(this.#source, ahead);
    const numContinued = this.#containers.findIndex(({ goesOn }) => !line.skip(goesOn));
    if (numContinued >= 0) {
      this.#containers.length = numContinued;
      this.#endLeaf();
    }
    if (this.#fence) return this.#beginCodeLine(line);
    while (this.#containers.length < DEEPEST && this.#openContainer(line)) this.#endLeaf();
    if (!this.#table || !ROW.test(line.rest)) this.#table = Table.at(line.rest, this.#parent);
    return this.#table ? this.#beginRow(line) : this.#beginProse(line);
  }

  #endLeaf() {
    this.#paragraph = this.#table = this.#fence = null;
  }

  #openContainer(line) {
    if (line.skip(QUOTE)) {
      this.#containers.push({ element: add(this.#parent, "blockquote", ""), goesOn: QUOTE });
      return true;
    }
    const [marker, indent, number] = (!line.isRule && line.skip(ITEM)) || [];
    if (!marker) return false;
    const tag = number ? "ol" : "ul";
    const last = this.#parent.lastElementChild;
    const element = add(last?.matches(tag) ? last : add(this.#parent, tag, ""), "li", "");
    if (number) element.value = Number(number);
    // Models indent by two under "1. " too.
    const goesOn = new RegExp(`^(?: {${indent.length + 2},${marker.length}}|\t| *(?=\r?\n))`);
    this.#containers.push({ element, goesOn });
    return true;
  }

  #beginCodeLine(line) {
    const { code, marks, indent } = this.#fence;
    const trimmed = line.whole?.trim();
    if (trimmed?.startsWith(marks) && /^(`+|~+)$/.test(trimmed)) {
      this.#endLeaf();
      return line.discard();
    }
    line.skip(indent);
    return verbatim(code);
  }

  #beginRow(line) {
    this.#paragraph = null;
    line.skip(ROW);
    return this.#table.beginRow() ?? line.discard();
  }

  #beginProse(line) {
    const paragraph = this.#paragraph;
    this.#endLeaf();
    if (line.whole?.trim() === "") return line.discard();
    if (line.isRule) {
      add(this.#parent, "hr", "");
      return line.discard();
    }
    const [, indent, marks, language] = line.whole?.match(FENCE) ?? [];
    if (marks) {
      const block = add(this.#parent, "pre", "");
      block.dataset.language = language.trim();
      this.#fence = { code: add(block, "code", ""), marks, indent: new RegExp(`^ {0,${indent.length}}`) };
      return line.discard();
    }
    const [, hashes] = line.skip(HEADING) ?? [];
    if (hashes) return new Inline(add(this.#parent, `h${Math.min(hashes.length + 2, 6)}`, "")); // below the page's own
    this.#paragraph = paragraph ?? add(this.#parent, "p", "");
    return new Inline(this.#paragraph);
  }
}

// The source from a line's beginning, as far ahead as one may look.
class LineStart {
  #source;

  constructor(source, ahead) {
    this.#source = source;
    this.rest = ahead;
  }

  // Null if the line's end is not in sight.
  get whole() {
    const end = this.rest.indexOf("\n");
    return end < 0 ? null : this.rest.slice(0, end);
  }

  get isRule() {
    return RULE.test(this.whole?.trim() ?? "");
  }

  skip(pattern) {
    const found = this.rest.match(pattern);
    if (found) {
      this.#source.drop(found[0].length);
      this.rest = this.rest.slice(found[0].length);
    }
    return found;
  }

  discard() {
    this.skip(/^[^\n]*\n/);
    return null;
  }
}

function verbatim(element) {
  return {
    read(source) {
      const end = source.text.indexOf("\n");
      source.show(element, end < 0 ? source.text.length : end + 1);
      return end < 0 ? null : "\n";
    },
  };
}

// A table whose rows begin with a pipe.
import { add } from "../dom.js";
import { Inline } from "./inline.js";

const MOST_COLUMNS = 32; // a browser lays out every column of every row, however short the row is
const HEAD = /^ *\|.*\r?\n[ >]*\|((?: *:?-+:? *\|)*(?: *:?-+:?)?) *\r?\n/;

export class Table {
  #element;
  #alignments;
  #numLines = 0;

  // Null unless the text begins with a row of names and a row of dashes.
  static at(text, parent) {
    const dashes = text.match(HEAD)?.[1].match(/:?-+:?/g);
    return dashes && dashes.length <= MOST_COLUMNS ? new Table(parent, dashes.map(alignmentOf)) : null;
  }

  constructor(parent, alignments) {
    this.#element = add(add(parent, "div", "table"), "table", "");
    this.#alignments = alignments;
  }

  // Returns the reader of the line's cells, or null for the row of dashes.
  beginRow() {
    this.#numLines += 1;
    if (this.#numLines === 2) return null;
    return new Row(add(this.#element, "tr", ""), this.#numLines === 1 ? "th" : "td", this.#alignments);
  }
}

function alignmentOf(dashes) {
  if (!dashes.endsWith(":")) return "";
  return dashes.startsWith(":") ? "center" : "right";
}

class Row {
  #element;
  #tag;
  #alignments;
  #cell = null;

  constructor(element, tag, alignments) {
    this.#element = element;
    this.#tag = tag;
    this.#alignments = alignments;
  }

  // As Inline's.
  read(source, ended) {
    while (true) {
      if (!this.#cell) {
        source.drop(source.text.match(/^[ \t\r]*/)[0].length);
        if (!source.text) return null;
        if (source.text.startsWith("\n")) {
          source.drop(1);
          return "\n";
        }
        this.#beginCell();
      }
      const end = this.#cell.read(source, ended);
      if (end !== "|") return end;
      this.#cell = null;
    }
  }

  // What a row has beyond the table's columns goes into one more cell.
  #beginCell() {
    const column = this.#element.childElementCount;
    const cell = add(this.#element, this.#tag, this.#alignments[column] ?? "");
    this.#cell = new Inline(cell, { endsAtPipe: column < this.#alignments.length });
  }
}

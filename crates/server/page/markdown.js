// Markdown blocks, drawn as the text arrives. A complete line is drawn once and stays. The line
// still being written is drawn as a draft, which is taken back when more of it comes.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const ALIGNMENT = /^(:?)-+(:?)$/;
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
// A longer draft is parsed again only once it has grown by a quarter, which keeps the total linear.
const LONG_DRAFT = 2000;

export class Markdown {
  #root;
  // The quotes and list items that are open, outermost first.
  #containers = [];
  // The paragraph, table or code block that the next line may continue.
  #leaf = null;
  #line = "";
  #draft = null;

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    const pieces = text.replaceAll("\r", "").split("\n");
    const last = pieces.pop();
    for (const piece of pieces) {
      this.#line += piece;
      this.#finishLine();
    }
    if (!last) return;
    this.#line += last;
    const parsed = this.#draft?.length ?? 0;
    if (parsed > LONG_DRAFT && this.#line.length < parsed * 1.25) {
      this.#draft.tail?.appendData(last);
      return;
    }
    this.#dropDraft();
    this.#draft = { containers: [...this.#containers], leaf: this.#leaf, nodes: [], length: this.#line.length };
    this.#draw(this.#line);
  }

  end() {
    if (this.#line) this.#finishLine();
  }

  #finishLine() {
    this.#dropDraft();
    this.#draw(this.#line);
    this.#line = "";
  }

  #dropDraft() {
    if (!this.#draft) return;
    for (const node of this.#draft.nodes) node.remove();
    this.#containers = this.#draft.containers;
    this.#leaf = this.#draft.leaf;
    this.#draft = null;
  }

  get #parent() {
    return this.#containers.at(-1)?.node ?? this.#root;
  }

  #add(parent, node) {
    parent.append(node);
    this.#draft?.nodes.push(node);
    return node;
  }

  // Adds a line's content, and notes where a long draft goes on.
  #addText(parent, content) {
    const node = this.#add(parent, element("span", "", content));
    if (this.#draft) this.#draft.tail = node.appendChild(new Text());
    return node;
  }

  #draw(line) {
    line = this.#continueContainers(line);
    if (this.#leaf?.fence) return this.#code(line);
    line = this.#openContainers(line);
    const text = line.trim();
    const leaf = this.#leaf;
    // A draft of nothing but marks could still become any block, and would flicker.
    if (this.#draft && /^[-*_+#`~|: ]*$/.test(text)) return;
    this.#leaf = null;
    if (!text) return;

    let match;
    if ((match = FENCE.exec(line))) {
      this.#openCode(match[1].length, match[2], match[3]);
    } else if ((match = HEADING.exec(line))) {
      // The page's title is the only h1.
      const heading = this.#add(this.#parent, element(`h${Math.min(match[1].length + 1, 6)}`));
      this.#addText(heading, inline(line.slice(match[0].length).trim().replace(/ #+$/, "")));
    } else if (RULE.test(line)) {
      this.#add(this.#parent, element("hr"));
    } else if (leaf?.columns && text.includes("|")) {
      this.#row(leaf.node, "td", text, leaf.columns);
      this.#leaf = leaf;
    } else if (!this.#openTable(leaf, text)) {
      const node = leaf?.text ? leaf.node : this.#add(this.#parent, element("p"));
      const content = inline(text);
      if (leaf?.text) content.prepend(element("br"));
      this.#addText(node, content);
      this.#leaf = { node, text };
    }
  }

  // Strips the marks of the containers that the line stays in, and closes the others.
  #continueContainers(line) {
    let kept = 0;
    for (const container of this.#containers) {
      if (container.quote) {
        const match = QUOTE.exec(line);
        if (!match) break;
        line = line.slice(match[0].length);
      } else {
        line = line.replace(/^\t/, "    ");
        const indent = indentOf(line);
        // Models often indent by two under "1. ", where CommonMark asks for three.
        if (indent < container.markAt + 2 && line.trim()) break;
        line = line.slice(Math.min(indent, container.textAt));
      }
      kept += 1;
    }
    if (kept < this.#containers.length) {
      this.#containers.length = kept;
      this.#leaf = null;
    }
    return line;
  }

  #openContainers(line) {
    while (this.#containers.length < MAX_DEPTH) {
      let match;
      if ((match = QUOTE.exec(line))) {
        this.#containers.push({ quote: true, node: this.#add(this.#parent, element("blockquote")) });
      } else if ((match = ITEM.exec(line)) && !RULE.test(line)) {
        const [mark, indent, number] = match;
        const tag = number ? "ol" : "ul";
        let list = this.#parent.lastElementChild;
        if (list?.localName !== tag) {
          list = this.#add(this.#parent, element(tag));
          if (number) list.start = Number(number);
        }
        const node = this.#add(list, element("li"));
        this.#containers.push({ node, markAt: indent.length, textAt: mark.length });
      } else {
        break;
      }
      line = line.slice(match[0].length);
      this.#leaf = null;
    }
    return line;
  }

  #openCode(indent, fence, language) {
    const node = element("code");
    const copy = copyButton("Copy the code", () => node.textContent);
    const caption = element("figcaption", "", element("span", "", language), copy);
    this.#add(this.#parent, element("figure", "code", caption, scrollable(element("pre", "", node))));
    this.#leaf = { node, fence, indent };
  }

  #code(line) {
    const { node, fence, indent } = this.#leaf;
    const text = line.trim();
    if (text && !text.replaceAll(fence[0], "") && indentOf(line) < indent + 4) {
      if (text.length >= fence.length) this.#leaf = null;
      if (!this.#leaf || this.#draft) return;
    }
    const content = line.slice(Math.min(indent, indentOf(line)));
    const added = this.#add(node, new Text(node.firstChild ? `\n${content}` : content));
    if (this.#draft) this.#draft.tail = added;
  }

  // If `text` is the row of dashes under a header, turns the paragraph's last line into a table.
  #openTable(paragraph, text) {
    if (this.#draft || !paragraph?.text || !text.includes("|")) return false;
    const marks = cells(text).map((cell) => ALIGNMENT.exec(cell));
    if (marks.includes(null) || marks.length > MAX_COLUMNS) return false;
    if (marks.length !== cells(paragraph.text).length) return false;
    paragraph.node.lastChild.remove();
    if (!paragraph.node.firstChild) paragraph.node.remove();

    const columns = marks.map(([, left, right]) => (right ? (left ? "center" : "right") : ""));
    const [head, body] = [element("thead"), element("tbody")];
    this.#row(head, "th", paragraph.text, columns);
    this.#add(this.#parent, scrollable(element("div", "table", element("table", "", head, body))));
    this.#leaf = { node: body, columns };
    return true;
  }

  #row(section, tag, text, columns) {
    const texts = cells(text);
    // Cells beyond the header's join the last one, so that no text is lost.
    texts.push(texts.splice(columns.length - 1).join(" | "));
    const row = columns.map((alignment, index) => element(tag, alignment, inline(texts[index] ?? "")));
    this.#add(section, element("tr", "", ...row));
  }
}

function indentOf(line) {
  return line.search(/[^ ]|$/);
}

function cells(row) {
  const texts = row.split(/(?<!\\)\|/);
  if (texts[0] === "") texts.shift();
  if (texts.length > 1 && texts.at(-1) === "") texts.pop();
  return texts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// Lets the keyboard reach a box that may scroll sideways.
function scrollable(node) {
  node.tabIndex = 0;
  return node;
}

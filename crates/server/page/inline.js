// Markdown within one line: code, links and emphasis, in time proportional to the line's length.

import { element } from "./dom.js";

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /!?\[(?<label>(?:[^[\]]|\[[^[\]]*\]){0,1000})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]*")?\)/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()[\]`*"]|\([^\s<>()]*\)){0,2000}(?:[\w/=#-]|\([^\s<>()]*\)))/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const PROTOCOLS = ["http:", "https:", "mailto:"];
const PUNCTUATION = /[\p{P}\p{S}]/u;
// These scripts put no spaces around emphasis.
const UNSPACED = /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Hangul}]/u;
// Bounds both the search for an opener and the depth of the elements.
const MAX_OPENERS = 16;

export function inline(text, inLink = false) {
  const nodes = [];
  const openers = [];
  const tokens = new RegExp(TOKEN);
  const findTicks = tickFinder(text);
  let done = 0;
  for (let match; (match = tokens.exec(text)); done = tokens.lastIndex) {
    const { escaped, ticks, run, label, target, bracketed, bare } = match.groups;
    const end = tokens.lastIndex;
    if (match.index > done) nodes.push(text.slice(done, match.index));
    if (escaped) {
      nodes.push(escaped);
    } else if (ticks) {
      const close = findTicks(ticks.length, end);
      if (close === undefined) {
        nodes.push(ticks);
      } else {
        nodes.push(element("code", "", text.slice(end, close).replace(/^ (.+) $/, "$1")));
        tokens.lastIndex = close + ticks.length;
      }
    } else if (run) {
      emphasize(nodes, openers, run, text[match.index - 1] ?? " ", text[end] ?? " ");
    } else {
      // An image becomes a link too, since loading it would tell its host what the model wrote.
      const address = target ?? bracketed ?? bare;
      const allowed = !inLink && isAllowed(address);
      nodes.push(allowed ? link(address, label ? inline(label, true) : address) : match[0]);
    }
  }
  if (done < text.length) nodes.push(text.slice(done));
  return fragment(nodes);
}

// Returns a function that finds the next run of exactly so many backticks, moving only forwards.
function tickFinder(text) {
  const runs = new Map();
  for (const { 0: ticks, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(ticks.length)) runs.set(ticks.length, []);
    runs.get(ticks.length).push(index);
  }
  return (length, from) => {
    const starts = runs.get(length) ?? [];
    while (starts.at(-1) < from) starts.pop();
    return starts.at(-1);
  };
}

// Closes what `run` can close, and leaves the rest of it as text that a later run may close.
function emphasize(nodes, openers, run, before, after) {
  const mark = run[0];
  const meaningful = mark === "~" ? run.length === 2 : run.length <= 3;
  const closes = meaningful && flanks(mark, before, after);
  const opens = meaningful && flanks(mark, after, before);
  let left = run.length;
  while (closes && left > 0) {
    // In *a**b**c*, the first ** opens: it does not close the single star.
    const found = openers.findLastIndex(
      (opener) => opener.mark === mark && !(opens && opener.length + run.length === 3),
    );
    if (found < 0) break;
    const { at } = openers[found];
    const used = Math.min(2, left, nodes[at].length);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(element(tag, "", fragment(nodes.splice(at + 1))));
    nodes[at] = nodes[at].slice(used);
    openers.length = nodes[at] ? found + 1 : found;
    left -= used;
  }
  if (left === 0) return;
  if (opens) openers.push({ mark, length: run.length, at: nodes.length });
  if (openers.length > MAX_OPENERS) openers.shift();
  nodes.push(mark.repeat(left));
}

// Whether a mark can stand between emphasized text, which ends in `inner`, and `outer`.
function flanks(mark, inner, outer) {
  if (/\s/.test(inner)) return false;
  if (/\s/.test(outer) || PUNCTUATION.test(outer) || UNSPACED.test(outer)) return true;
  return mark !== "_" && !PUNCTUATION.test(inner);
}

function isAllowed(address) {
  try {
    return PROTOCOLS.includes(new URL(address).protocol);
  } catch {
    return false;
  }
}

function link(address, content) {
  const node = element("a", "", content);
  node.href = node.title = new URL(address).href;
  node.target = "_blank";
  node.rel = "noopener noreferrer";
  return node;
}

function fragment(nodes) {
  const result = document.createDocumentFragment();
  let text = "";
  for (const node of nodes) {
    if (typeof node === "string") {
      text += node;
    } else {
      if (text) result.append(text);
      result.append(node);
      text = "";
    }
  }
  if (text) result.append(text);
  return result;
}

// The Markdown that models write, as DOM nodes. HTML stays text, and an image becomes a link.
// Spans and nesting are bounded, so that any text takes linear time.
import { copyOnClick, element } from "./dom.js";
import { highlight } from "./highlight.js";

const MAX_DEPTH = 12;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,99} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const DIVIDER = /^(?=.*\|)(?=.*-)[-|: ]+$/;

const SPANS = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /\*(?<em>[^\s*](?:[^*]*[^\s*])?)\*(?!\w)/,
    /\b_(?<i>[^\s_](?:[^_]*[^\s_])?)_\b/,
    /~~(?<del>[^~]+)~~/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<address>https?:\/\/[!#-&+-;=?-Z_a-z~]*[\w/=])/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, [label || href]);
}

function span(found, depth) {
  if (found.escaped) return found.escaped;
  if (found.code) return element("code", {}, [found.code]);
  if (found.target || found.address) return link(found.target ?? found.address, found.label);
  const tag = ["strong", "em", "i", "del"].find((name) => found[name]);
  return element(tag, {}, spans(found[tag], depth + 1));
}

function spans(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPANS) : []) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, width) => line.slice(Math.min(indentOf(line), width));
const isBlank = (line) => line.trim() === "";

// The first line after `start` for which `belongs` is false.
function endOf(lines, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// Each reader below takes the block that starts at a line, if it is of its kind. It returns where
// that ends, and a function that builds it.

function readCode(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && /^\s*(`+|~+)\s*$/.test(line);
  const last = endOf(lines, start, (line) => !closes(line));
  const build = () => {
    const code = lines.slice(start + 1, last).map((line) => unindent(line, indent.length)).join("\n");
    const button = copyOnClick(element("button", { type: "button" }, ["Copy"]), () => code);
    return element("figure", { className: "code", dir: "ltr" }, [
      element("figcaption", {}, [element("span", {}, [language]), button]),
      element("pre", {}, [element("code", {}, highlight(code, language))]),
    ]);
  };
  return { end: last + 1, build };
}

function readHeading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]) ?? [];
  const build = () => element(`h${Math.min(marks.length + 1, 4)}`, {}, spans(text));
  return marks && { end: start + 1, build };
}

function readRule(lines, start) {
  return RULE.test(lines[start]) && { end: start + 1, build: () => element("hr") };
}

function readQuote(lines, start, depth) {
  if (!QUOTE.test(lines[start])) return null;
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => element("blockquote", {}, nested(inner(), depth)) };
}

function readList(lines, start, depth) {
  const [, indent, number] = ITEM.exec(lines[start]) ?? [];
  if (indent === undefined) return null;
  const isInner = (line) => isBlank(line) || indentOf(line) > indent.length + 1;
  const isItem = (line) => ITEM.test(line) && !ITEM.exec(line)[2] === !number && !RULE.test(line);
  const end = endOf(lines, start, (line) => isInner(line) || isItem(line));
  const build = () => {
    const list = number ? element("ol", { start: number }) : element("ul");
    for (let at = start, next; at < end; at = next) {
      const width = ITEM.exec(lines[at])[0].length;
      next = endOf(lines, at, isInner);
      const rest = lines.slice(at + 1, next).map((line) => unindent(line, width));
      list.append(element("li", {}, nested([lines[at].slice(width), ...rest], depth)));
    }
    return list;
  };
  return { end, build };
}

const startsTable = (lines, at) => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");

function readTable(lines, start) {
  if (!startsTable(lines, start)) return null;
  const end = endOf(lines, start, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
  };
  const build = () => {
    const body = lines.slice(start + 2, end).map((line) => row(line, "td"));
    const table = element("table", {}, [row(lines[start], "th"), ...body]);
    return element("figure", { className: "table" }, [table]);
  };
  return { end, build };
}

function readParagraph(lines, start) {
  const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line));
  const goesOn = (line, at) => !isBlank(line) && !opensBlock(line) && !startsTable(lines, at);
  const end = endOf(lines, start, goesOn);
  const text = () => lines.slice(start, end).join("\n").trim();
  return { end, build: () => element("p", {}, spans(text())) };
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function* blocks(lines, depth) {
  for (let start = 0; start < lines.length; start++) {
    if (isBlank(lines[start])) continue;
    let block = null;
    for (const read of READERS) block ||= read(lines, start, depth);
    yield { source: lines.slice(start, block.end).join("\n"), build: block.build };
    start = block.end - 1;
  }
}

function nested(lines, depth) {
  if (depth === MAX_DEPTH) return [lines.join("\n")];
  return Array.from(blocks(lines, depth + 1), (block) => block.build());
}

const sources = new WeakMap();

// Makes the container show the text. Blocks that have not changed keep their nodes.
export function renderMarkdown(container, text) {
  const old = [...container.children];
  let n = 0;
  for (const { source, build } of blocks(text.split(/\r?\n/), 0)) {
    const before = old[n++];
    if (sources.get(before) === source) continue;
    const node = build();
    node.dir ||= "auto"; // for the whole block, so that a list's marks stand by its text
    sources.set(node, source);
    if (before) before.replaceWith(node);
    else container.append(node);
  }
  for (const node of old.slice(n)) node.remove();
}

// Colours for code: comments, strings, numbers and keywords. A comment or a string may be unclosed,
// as it is while it streams, and so no pattern ever goes back over its text.
import { element } from "./dom.js";

const MAX_LENGTH = 50_000; // A block is built again for every frame in which it grows.

const HASH = /(?<![\w$]|\$\{)#.*/;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const DASHES = /--.*|\/\*[^]*?(?:\*\/|$)/;
const DOUBLE = /"(?:\\[^]|[^"\\\n])*"?/;
const SINGLE = /'(?:\\[^]|[^'\\\n])*'?/;
const CHARACTER = /'(?:\\[^'\n]{0,9}|\\'|[^'\\\n])'/;
const TRIPLE = /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)/;
const TICKS = /`(?:\\[^]|[^`\\])*`?/;

const FLOW = "if else for while do break continue return case switch default try catch finally throw true false";

const LANGUAGES = [
  {
    names: "c h cpp c++ cc hpp cuda cu java cs csharp kotlin swift",
    comment: SLASHES,
    strings: [DOUBLE, CHARACTER],
    keywords: `${FLOW} auto bool char class const double enum extends extern final float fun func goto import
      include define inline int interface let long namespace new null nullptr NULL override package private
      protected public short sizeof static struct template this typedef union unsigned using val var virtual void`,
  },
  {
    names: "js javascript jsx mjs ts typescript tsx",
    comment: SLASHES,
    strings: [DOUBLE, SINGLE, TICKS],
    keywords: `${FLOW} as async await class const delete enum export extends from function import in instanceof
      interface let new null of static this type typeof undefined var void yield`,
  },
  {
    names: "python py",
    comment: HASH,
    strings: [TRIPLE, DOUBLE, SINGLE],
    keywords: `and as assert async await break class continue def del elif else except False finally for from
      global if import in is lambda None nonlocal not or pass raise return True try while with yield`,
  },
  {
    names: "rust rs",
    comment: SLASHES,
    strings: [DOUBLE, CHARACTER],
    keywords: `as async await break const continue dyn else enum false fn for if impl in let loop match mod move
      mut pub ref return self Self static struct trait true type unsafe use where while`,
  },
  {
    names: "go golang",
    comment: SLASHES,
    strings: [DOUBLE, CHARACTER, TICKS],
    keywords: `break case chan const continue default defer else false for func go if import interface map nil
      package range return select struct switch true type var`,
  },
  {
    names: "sh bash shell zsh",
    comment: HASH,
    strings: [DOUBLE, SINGLE],
    keywords: "case do done elif else esac exit export fi for function if in local return then until while",
  },
  {
    names: "sql",
    comment: DASHES,
    strings: [SINGLE],
    flags: "i",
    keywords: `and as by create delete distinct from group having in inner insert into is join left limit not null
      on or order select set table union update values where with`,
  },
  { names: "json jsonc", comment: SLASHES, strings: [DOUBLE], keywords: "true false null" },
  { names: "yaml yml toml", comment: HASH, strings: [DOUBLE], keywords: "true false null" },
];

const PATTERNS = new Map(
  LANGUAGES.flatMap(({ names, comment, strings, keywords, flags = "" }) => {
    const kinds = {
      comment: comment.source,
      string: strings.map((pattern) => pattern.source).join("|"),
      number: /\b\d\w*(?:\.\d\w*)?/.source,
      keyword: `\\b(?:${keywords.split(/\s+/).join("|")})\\b`,
    };
    const source = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern})`).join("|");
    return names.split(" ").map((name) => [name, new RegExp(source, `g${flags}`)]);
  }),
);

// The code as strings and spans. That of an unknown language stays plain.
export function highlight(code, language) {
  const pattern = code.length <= MAX_LENGTH && PATTERNS.get(language.toLowerCase());
  const nodes = [];
  let end = 0;
  for (const { 0: text, index, groups } of pattern ? code.matchAll(pattern) : []) {
    const className = Object.keys(groups).find((kind) => groups[kind]);
    nodes.push(code.slice(end, index), element("span", { className }, [text]));
    end = index + text.length;
  }
  return [...nodes, code.slice(end)];
}

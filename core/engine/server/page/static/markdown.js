// A reply's Markdown as elements. Its HTML stays text, and its images become links.

import { copyButton, element } from "./dom.js";
import highlighter from "./libraries/highlight.js";
import MarkdownIt from "./libraries/markdown-it.js";

const { DOMPurify: purifier, temml } = window; // index.html loads these two, which are not modules.
const LONGEST_COLOURED = 20_000; // Characters of code. Colouring more would stall the page.
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: true,
};
// $$display$$, \[display\], \(inline\) and $inline$, but not "$5 or $6".
const MATH = /\$\$([^$]{1,4000})\$\$|\\\[([^]{1,4000}?)\\\]|\\\((.{1,1000}?)\\\)|\$(?!\s)([^$`\n]{1,1000})(?<!\s)\$(?!\w)/y;

const parser = new MarkdownIt({
  html: false,
  linkify: true,
  breaks: true,
  highlight: (code, language) =>
    highlighter.getLanguage(language) && code.length <= LONGEST_COLOURED
      ? highlighter.highlight(code, { language }).value
      : "",
});
parser.linkify.set({ fuzzyLink: false }); // "setup.py" is a file, not a site in Paraguay.
const { escapeHtml } = parser.utils;
const { rules } = parser.renderer;

parser.inline.ruler.before("escape", "math", (state, silent) => {
  MATH.lastIndex = state.pos;
  const found = MATH.exec(state.src);
  if (!found || MATH.lastIndex > state.posMax) return false;
  state.pos = MATH.lastIndex;
  if (silent) return true;
  const [, dollars, brackets, ...inline] = found;
  const token = state.push("math", "", 0);
  token.content = dollars ?? brackets ?? inline.find(Boolean);
  token.info = dollars || brackets ? "math display" : "math";
  return true;
});
rules.math = (tokens, i) => `<span class="${tokens[i].info}">${escapeHtml(tokens[i].content)}</span>`;
rules.image = (tokens, i) =>
  `<a href="${escapeHtml(tokens[i].attrGet("src"))}">${escapeHtml(tokens[i].content || "image")}</a>`;
rules.th_open = rules.td_open = (tokens, i) => {
  const side = tokens[i].attrGet("style")?.replace("text-align:", ""); // The policy forbids styles.
  return `<${tokens[i].tag} align="${side ?? "left"}">`;
};

function build(html) {
  const block = purifier.sanitize(html, ALLOWED);
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const math of block.querySelectorAll(".math")) {
    const tex = math.textContent;
    const displayMode = math.classList.contains("display");
    try {
      temml.render(tex, math, { displayMode, throwOnError: true, maxSize: [10, 100] });
    } catch {
      math.replaceChildren(element("code", {}, tex)); // It is not TeX that Temml reads.
    }
    // \label{send} would take the id of the page's own button, and \ref{x} would leave the chat.
    for (const name of ["id", "href"]) {
      for (const node of math.querySelectorAll(`[${name}]`)) node.removeAttribute(name);
    }
  }
  for (const pre of block.querySelectorAll("pre")) {
    const language = pre.firstChild.className.replace("language-", "");
    const copy = copyButton(pre.textContent.replace(/\n$/, ""), "Copy code");
    const frame = element("div.code", {}, element("div.row", {}, element("span.note", {}, language), copy));
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return block.firstElementChild ?? element("p");
}

/** The tokens of each paragraph, list, table or piece of code. */
function* blocksOf(tokens) {
  let block = [];
  for (const token of tokens) {
    block.push(token);
    if (token.level === 0 && token.nesting <= 0) {
      yield block;
      block = [];
    }
  }
}

const sources = new WeakMap();

/** Blocks that have not changed stay, so that text can be selected while a reply grows. */
export function showMarkdown(target, text) {
  const blocks = [...blocksOf(parser.parse(text, {}))];
  blocks.forEach((tokens, i) => {
    const source = JSON.stringify(tokens.map((token) => [token.tag, token.info, token.content]));
    const old = target.children[i];
    if (old && sources.get(old) === source) return;
    const node = build(parser.renderer.render(tokens, parser.options, {}));
    sources.set(node, source);
    if (old) old.replaceWith(node);
    else target.append(node);
  });
  while (target.children.length > blocks.length) target.lastChild.remove();
}

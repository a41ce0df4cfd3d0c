// The list of saved chats. On a phone it slides over the page.

import { asMarkdown } from "./chat.js";
import { $, button, element } from "./dom.js";

export function setSidebarOpen(open) {
  $("toggle-sidebar").ariaExpanded = String(open);
}

function download(chat) {
  const href = URL.createObjectURL(new Blob([asMarkdown(chat)], { type: "text/markdown" }));
  element("a", { href, download: `${chat.title}.md` }).click();
  URL.revokeObjectURL(href);
}

/** `actions` has rename and remove. */
export function showChats(chats, current, actions) {
  const wanted = $("search").value.trim().toLowerCase();
  const has = (text) => text.toLowerCase().includes(wanted);
  const found = chats.filter((chat) => has(chat.title) || chat.messages.some(({ text }) => has(text)));
  $("chats").replaceChildren(...found.sort((a, b) => b.updated - a.updated).map((chat) => {
    const link = { href: `#${chat.id}`, title: chat.title, onclick: () => setSidebarOpen(false) };
    if (chat !== current) return element("li", {}, element("a", link, chat.title));
    return element("li", {},
      element("a", { ...link, ariaCurrent: "page" }, chat.title),
      button("Rename", () => actions.rename(chat, prompt("A name for this chat", chat.title)?.trim())),
      button("Download", () => download(chat)),
      button("Delete", () => confirm(`Delete "${chat.title}"?`) && actions.remove(chat)));
  }));
}

$("toggle-sidebar").onclick = () => setSidebarOpen(true);
$("scrim").onclick = () => setSidebarOpen(false);

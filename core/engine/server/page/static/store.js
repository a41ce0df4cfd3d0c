// Chats in the browser's IndexedDB, which every tab shares.

import { VERSION } from "./chat.js";
import { showProblem } from "./dom.js";
import { createStore, del, set, get, values } from "./libraries/idb-keyval.js";

const store = createStore("engine", "chats");
const tabs = new BroadcastChannel("engine.chats");

/** A browser may refuse storage, or run out of it. The chat then goes on, unsaved. */
async function attempt(what, work) {
  try {
    return await work();
  } catch (error) {
    showProblem(`The browser could not ${what} (${error?.name}). Allow this site to store data, or delete old chats.`);
  }
}

function known(chat) {
  if (chat?.version > VERSION) showProblem("Some chats were saved by a later engine. Upgrade it to see them.");
  return chat?.version === VERSION;
}

export async function loadChats() {
  return ((await attempt("read your chats", () => values(store))) ?? []).filter(known);
}

/** `writing`: this tab is writing a reply in it, and will save it again. */
export async function saveChat(chat, writing) {
  await attempt("save this chat", () => set(chat.id, chat, store));
  tabs.postMessage({ id: chat.id, writing });
}

export async function deleteChat(chat) {
  await attempt("delete this chat", () => del(chat.id, store));
  tabs.postMessage({ id: chat.id, writing: false });
}

/** Calls back with the id of a chat that another tab changed, the chat unless it was deleted, and
 * whether that tab is still writing. */
export function onChatChanged(callback) {
  tabs.onmessage = async ({ data: { id, writing } }) => {
    const chat = await get(id, store);
    callback(id, known(chat) ? chat : null, writing);
  };
}

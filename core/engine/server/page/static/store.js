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

export async function saveChat(chat) {
  await attempt("save this chat", () => set(chat.id, chat, store));
  tabs.postMessage(chat.id);
}

export async function deleteChat(chat) {
  await attempt("delete this chat", () => del(chat.id, store));
  tabs.postMessage(chat.id);
}

/** Calls back with the id of a chat that another tab changed, and the chat unless it was deleted. */
export function onChatChanged(callback) {
  tabs.onmessage = async ({ data: id }) => {
    const chat = await get(id, store);
    callback(id, known(chat) ? chat : null);
  };
}

// The page's state: the chats, the open one (named in the address) and the replies being written.

import { addMessage, branchTo, chooseVersion, newChat } from "./chat.js";
import { showWriting, startComposer } from "./composer.js";
import { $, showProblem } from "./dom.js";
import { scrollToEnd, showMessages, showProgress } from "./messages.js";
import { chooseModel, chosenModel, loadModels, showAbout } from "./models.js";
import { writeReply } from "./reply.js";
import { editSettings } from "./settings.js";
import { setSidebarOpen, showChats } from "./sidebar.js";
import { deleteChat, loadChats, onChatChanged, saveChat } from "./store.js";

const SAVE_EVERY = 1000; // Milliseconds of a reply that a closed tab may lose.
const chats = new Map();
const running = new Map(); // By chat id: the reply, and the AbortController that stops it.
let current = newChat();

function showList() {
  showChats([...chats.values()], current, actions);
}

function show() {
  const writing = running.get(current.id)?.reply;
  const used = branchTo(current, current.leaf).findLast(({ usage }) => usage)?.usage.total_tokens;
  const most = chosenModel()?.max_model_len;
  $("context").textContent = used && most ? `${used.toLocaleString()} of ${most.toLocaleString()} tokens` : "";
  document.title = current.title || "engine";
  showMessages(current, actions, writing);
  showWriting(Boolean(writing));
  showList();
}

function save(chat) {
  if (chats.get(chat.id) === chat) saveChat(chat); // Not if it has been deleted.
}

async function write(chat, reply) {
  const controller = new AbortController();
  let frame = 0;
  const saving = setInterval(() => save(chat), SAVE_EVERY);
  running.set(chat.id, { reply, controller });
  Object.assign(chat, { model: reply.model, updated: Date.now() });
  reply.error = null;
  save(chat);
  showProblem("");
  show();
  scrollToEnd();
  await writeReply(chat, reply, controller.signal, () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => showProgress(reply));
  });
  cancelAnimationFrame(frame);
  clearInterval(saving);
  running.delete(chat.id);
  save(chat);
  if (reply.error || !chosenModel()?.loaded) refreshModels(); // They may have changed.
  if (chat !== current) return;
  show();
  if (reply.error) scrollToEnd();
}

function answer(parent) {
  const model = $("model").value;
  write(current, addMessage(current, { parent, role: "assistant", text: "", reasoning: "", model }));
}

function send(text, attachments, parent = current.leaf) {
  if (running.has(current.id) || !(text.trim() || attachments.length)) return false;
  if (!chats.has(current.id)) history.pushState(null, "", `#${current.id}`);
  chats.set(current.id, current);
  addMessage(current, { parent, role: "user", text, attachments });
  answer(current.leaf);
  return true;
}

const actions = {
  edit: (message, text) => send(text, message.attachments, message.parent),
  retry: (reply) => answer(reply.parent),
  resume: (reply) => write(current, reply),
  choose(message) {
    chooseVersion(current, message);
    save(current);
    show();
  },
  rename(chat, title) {
    chat.title = title || chat.title;
    save(chat);
    show();
  },
  remove(chat) {
    running.get(chat.id)?.controller.abort();
    chats.delete(chat.id);
    deleteChat(chat);
    openChat();
  },
};

function openChat() {
  current = chats.get(location.hash.slice(1)) ?? newChat();
  chooseModel(current.model);
  show();
  scrollToEnd();
}

async function refreshModels() {
  const before = JSON.stringify(chosenModel());
  await loadModels();
  if (JSON.stringify(chosenModel()) !== before) show();
}

$("new-chat").onclick = () => {
  if (location.hash) history.pushState(null, "", "#");
  setSidebarOpen(false);
  openChat();
  $("prompt").focus();
};
$("open-settings").onclick = () => editSettings().then(refreshModels);
$("about").parentElement.ontoggle = showAbout;
$("search").oninput = showList;
$("model").onchange = show;
addEventListener("hashchange", openChat);
onChatChanged((id, chat) => {
  if (running.has(id)) return;
  if (chat) chats.set(id, chat);
  else chats.delete(id);
  if (id !== current.id) return showList();
  current = chat ?? newChat();
  show();
});

for (const chat of await loadChats()) chats.set(chat.id, chat);
openChat();
startComposer(send, () => running.get(current.id)?.controller.abort());
await loadModels();
chooseModel(current.model);
show();

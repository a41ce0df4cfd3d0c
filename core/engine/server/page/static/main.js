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
const elsewhere = new Map(); // By chat id: when another tab last saved a reply that it is writing.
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
  if (chats.get(chat.id) === chat) saveChat(chat, running.has(chat.id)); // Not if it has been deleted.
}

/** A tab saves a whole chat, so of two that changed it at once, one would lose its messages. */
function mayChange(chat) {
  const taken = Date.now() - (elsewhere.get(chat.id) ?? 0) < 5 * SAVE_EVERY; // That tab may have closed.
  if (taken) showProblem("Another tab is writing a reply in this chat. Wait for it, or stop it there.");
  return !taken;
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
  if (running.has(current.id) || !(text.trim() || attachments.length) || !mayChange(current)) return false;
  if (!chats.has(current.id)) history.pushState(null, "", `#${current.id}`);
  chats.set(current.id, current);
  addMessage(current, { parent, role: "user", text, attachments });
  answer(current.leaf);
  return true;
}

const actions = {
  edit: (message, text, attachments) => send(text, attachments, message.parent),
  retry: (reply) => mayChange(current) && answer(reply.parent),
  resume: (reply) => mayChange(current) && write(current, reply),
  choose(message) {
    if (!mayChange(current)) return;
    chooseVersion(current, message);
    save(current);
    show();
  },
  rename(chat, title) {
    if (!mayChange(chat)) return;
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
onChatChanged((id, chat, writing) => {
  if (chat && running.has(id)) return;
  running.get(id)?.controller.abort();
  elsewhere.set(id, writing ? Date.now() : 0);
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

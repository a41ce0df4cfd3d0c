// A chat is a tree: an edit or a retry adds a branch, and loses nothing.
//
// chat:    { version, id, title, updated, model, leaf, messages }
// message: { parent, role, text, attachments?, reasoning?, model?, usage?, timing?, finish?, error?, skipped? }
// `parent` and `leaf` index `messages`, and -1 is the root. A reply's `skipped` counts the first
// messages of its branch that were not sent, since the server could not take so much.

export const VERSION = 1;

export function newChat() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { version: VERSION, id, title: "", updated: Date.now(), model: "", leaf: -1, messages: [] };
}

export function addMessage(chat, message) {
  chat.leaf = chat.messages.push(message) - 1;
  chat.title ||= (message.text.trim() || message.attachments[0].name).replace(/\s+/g, " ").slice(0, 80);
  return message;
}

/** The messages from the first down to that of this index. */
export function branchTo(chat, index) {
  const branch = [];
  for (; index >= 0; index = chat.messages[index].parent) branch.push(chat.messages[index]);
  return branch.reverse();
}

export function versionsOf(chat, message) {
  return chat.messages.filter((other) => other.parent === message.parent);
}

/** Goes to this message, and on to the latest of what follows it. */
export function chooseVersion(chat, message) {
  for (let index = chat.messages.indexOf(message); index >= 0; ) {
    chat.leaf = index;
    index = chat.messages.findLastIndex((other) => other.parent === chat.leaf);
  }
}

/** Messages in OpenAI's form. Some templates refuse empty turns, or two of one role in a row. */
export function turnsOf(messages) {
  const turns = [];
  for (const { role, text, reasoning, attachments = [] } of messages) {
    const files = attachments.filter((file) => !file.url);
    const words = [...files.map((file) => `File ${file.name}:\n${file.text}`), text].filter(Boolean);
    const images = attachments.filter((file) => file.url);
    if (!words.length && !images.length) continue;
    if (turns.at(-1)?.role !== role) turns.push({ role, reasoning, words: [], images: [] });
    turns.at(-1).words.push(...words);
    turns.at(-1).images.push(...images.map(({ url }) => ({ type: "image_url", image_url: { url } })));
  }
  return turns.map(({ role, reasoning, words, images }) => {
    const text = words.join("\n\n");
    const content = images.length ? [...images, { type: "text", text }] : text;
    return { role, content, reasoning: reasoning || undefined };
  });
}

export function asMarkdown(chat) {
  const parts = branchTo(chat, chat.leaf).map((m) => `## ${m.role === "user" ? "You" : m.model}\n\n${m.text}`);
  return `# ${chat.title}\n\n${parts.join("\n\n")}\n`;
}

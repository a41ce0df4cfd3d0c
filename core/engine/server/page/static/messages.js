// The messages on the screen. `actions` has what their buttons do: edit, retry, resume and choose.

import { attachmentItems } from "./attachments.js";
import { branchTo, versionsOf } from "./chat.js";
import { $, button, copyButton, element } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const articles = new WeakMap(); // By message, as are those that are being edited:
const editors = new WeakMap();

const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;

function speedOf({ usage, timing, finish, error, model }, writing) {
  if (!timing) return writing ? "Waiting for the model…" : error ? "" : "Stopped";
  const cached = usage.prompt_tokens_details?.cached_tokens;
  return [
    count(usage.completion_tokens, "token"),
    timing.rate > 0 && isFinite(timing.rate) && `${timing.rate.toFixed(1)} tokens/s`,
    `first in ${(timing.wait / 1000).toFixed(2)} s`,
    cached && `${cached.toLocaleString()} cached`,
    finish === "length" && "cut off by the token limit",
    !writing && !finish && "stopped",
    model !== $("model").value && model,
  ].filter(Boolean).join(" · ");
}

function versionButtons(chat, message, actions, disabled) {
  const versions = versionsOf(chat, message);
  const at = versions.indexOf(message);
  const step = (text, ariaLabel, to) => button(text, () => actions.choose(to), { ariaLabel, disabled: disabled || !to });
  return versions.length < 2 ? [] : [
    step("‹", "Previous version", versions[at - 1]),
    element("span.note", {}, `${at + 1}/${versions.length}`),
    step("›", "Next version", versions[at + 1]),
  ];
}

function openEditor(message, actions) {
  const box = element("textarea", { value: message.text, ariaLabel: "Edit message" });
  const list = element("ul.attachments");
  let kept;
  function keep(files) {
    kept = files;
    list.replaceChildren(...attachmentItems(kept, (file) => keep(kept.filter((other) => other !== file))));
  }
  function close() {
    editors.delete(message);
    editor.replaceWith(articles.get(message));
  }
  const editor = element("form.editor", {}, list, box,
    element("div.row", {}, button("Cancel", close), element("button.primary", {}, "Save and send")));
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (actions.edit(message, box.value, kept)) close();
  };
  keep(message.attachments);
  editors.set(message, editor);
  articles.get(message).replaceWith(editor);
  box.focus();
}

function question(chat, message, actions, disabled) {
  const article = element("article.user", {},
    element("ul.attachments", {}, ...attachmentItems(message.attachments)),
    message.text && element("div.text", {}, message.text),
    element("div.actions", {},
      ...versionButtons(chat, message, actions, disabled),
      copyButton(message.text, "Copy message"),
      button("Edit", () => openEditor(message, actions), { disabled })));
  articles.set(message, article);
  const editor = editors.get(message);
  if (editor) editor.querySelector(".primary").disabled = disabled;
  return editor ?? article;
}

function answer(chat, reply, actions, writing) {
  const disabled = Boolean(writing);
  const unfinished = reply.text && reply.finish !== "stop" && reply === chat.messages[chat.leaf];
  const { error } = reply;
  const article = element("article.assistant", { ariaBusy: String(reply === writing) },
    element("p.note.skipped"),
    element("details.reasoning", {}, element("summary"), element("div.markdown")),
    element("div.text.markdown"),
    error && element("div.error", { role: "alert" }, error.message,
      error.detail && element("details.note", {}, element("summary", {}, "Details"), error.detail)),
    element("div.actions", {},
      ...versionButtons(chat, reply, actions, disabled),
      reply !== writing && reply.text && copyButton(reply.text, "Copy reply"),
      button("Retry", () => actions.retry(reply), { disabled }),
      unfinished && !writing && button("Continue", () => actions.resume(reply)),
      element("span.note.speed")));
  fill(article, reply, reply === writing);
  return article;
}

function fill(article, reply, writing) {
  const part = (selector) => article.querySelector(selector);
  part(".skipped").hidden = !reply.skipped;
  part(".skipped").textContent =
    `The chat is too long, so the model did not see the first ${count(reply.skipped ?? 0, "message")}.`;
  part(".reasoning").hidden = !reply.reasoning;
  part(".reasoning summary").textContent = writing && !reply.text ? "Reasoning…" : "Reasoning";
  showMarkdown(part(".reasoning .markdown"), reply.reasoning);
  showMarkdown(part(".text"), reply.text);
  part(".speed").textContent = speedOf(reply, writing);
}

/** Follows the end of the chat, unless the reader has scrolled away from it. */
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) scrollToEnd();
}

export function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

/** `writing` is the reply that the model is writing, if any. */
export function showMessages(chat, actions, writing) {
  const focused = document.activeElement;
  following(() => {
    $("log").replaceChildren(...branchTo(chat, chat.leaf).map((message) => {
      if (message.role === "user") return question(chat, message, actions, Boolean(writing));
      const article = answer(chat, message, actions, writing);
      article.querySelector(".reasoning").open = articles.get(message)?.querySelector(".reasoning").open;
      articles.set(message, article);
      return article;
    }));
  });
  if (focused?.closest(".editor")) focused.focus({ preventScroll: true });
}

export function showProgress(reply) {
  const article = articles.get(reply);
  if (article?.isConnected) following(() => fill(article, reply, true));
}

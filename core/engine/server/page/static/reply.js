// Having the model write a reply, or more of one.

import { streamChat } from "./api.js";
import { branchTo, turnsOf } from "./chat.js";
import { sampling, systemPrompt } from "./settings.js";

/** Where to start so as to send about half as much, or -1. Dropping many turns at once lets the
 * next several requests share a cached prefix. The last question is never dropped. */
function laterStart(history, start) {
  const questions = [...history.keys()].filter((i) => i > start && history[i].role === "user");
  return questions[Math.floor((questions.length - 1) / 2)] ?? -1;
}

/** Whether fewer messages might be accepted. The limit on images has no code of its own. */
const isTooMuch = ({ code, message }) =>
  ["context_length_exceeded", "request_too_large"].includes(code) || message.includes("--limit-mm-per-prompt.");

async function stream(reply, history, signal, onChange) {
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  const continuing = reply.text ? { continue_final_message: true, add_generation_prompt: false } : {};
  const messages = [...system, ...turnsOf([...history.slice(reply.skipped), reply])];
  const sent = performance.now();
  let first = null;
  if (!reply.text) reply.reasoning = "";
  for await (const chunk of streamChat({ model: reply.model, messages, ...sampling(), ...continuing }, signal)) {
    const { delta = {}, finish_reason: finish } = chunk.choices[0] ?? {};
    const now = performance.now();
    reply.text += delta.content ?? "";
    reply.reasoning += delta.reasoning ?? "";
    reply.finish = finish ?? reply.finish;
    reply.usage = chunk.usage ?? reply.usage;
    const tokens = chunk.usage?.completion_tokens;
    if (tokens) {
      first ??= { now, tokens };
      reply.timing = { wait: first.now - sent, rate: (1000 * (tokens - first.tokens)) / (now - first.now) };
    }
    onChange();
  }
}

/** Never throws: a failure is left in `reply.error`. */
export async function writeReply(chat, reply, signal, onChange) {
  const history = branchTo(chat, reply.parent);
  const before = history.findLast((message) => message.model === reply.model && message.usage);
  const skipped = (reply.skipped ??= before?.skipped ?? 0);
  reply.error = reply.finish = null;
  for (;;) {
    try {
      return await stream(reply, history, signal, onChange);
    } catch (error) {
      if (signal.aborted) return;
      const start = isTooMuch(error) ? laterStart(history, reply.skipped) : -1;
      if (start < 0) {
        if (!reply.usage) reply.skipped = skipped;
        reply.error = { message: error.message, detail: error.detail };
        return;
      }
      reply.skipped = start;
    }
  }
}

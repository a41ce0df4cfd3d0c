// Calls to the server. What they throw has a message for a person to read.

import { apiKey, askForKey } from "./settings.js";

const ADVICE = {
  context_length_exceeded: "This is more than the model can read at once. Edit it to be shorter, or start a new chat.",
  invalid_api_key: "This server needs an API key. Enter it in Settings.",
  model_not_found: "The server no longer has this model. Choose another.",
  queue_full: "The server is busy. Retry in a moment.",
  request_too_large: "This is more than the server accepts at once. Edit it to have fewer or smaller files.",
};
const UNREACHABLE = "The server cannot be reached. Check that it is running, then retry.";
const BROKEN = "The connection closed before the reply ended.";

function refusal({ code, message }) {
  return Object.assign(new Error(ADVICE[code] ?? message), { code, detail: ADVICE[code] && message });
}

const failWith = (message) => () => Promise.reject(new Error(message));

async function call(path, options = {}) {
  // Relative, for proxies. Not from the address bar, which may hold a password.
  const url = new URL(path, location.origin + location.pathname);
  for (;;) {
    const headers = { "content-type": "application/json" };
    if (apiKey()) headers.authorization = `Bearer ${apiKey()}`;
    const response = await fetch(url, { ...options, headers }).catch(failWith(UNREACHABLE));
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
    const status = `The server answered with status ${response.status}. Retry in a moment.`;
    throw refusal(body?.error?.message ? body.error : { message: status });
  }
}

export const getJson = async (path) => (await call(path)).json();

export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { continuous_usage_stats: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failWith(BROKEN));
    if (done) throw new Error(BROKEN);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}

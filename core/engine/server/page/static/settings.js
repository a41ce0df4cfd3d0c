// The settings dialog, and the one that asks for a key. A key lasts only as long as its tab.

import { $, ask } from "./dom.js";

const VERSION = 1;
const NAME = "engine.settings";
const KEY = "engine.key";
const fields = [...$("settings").querySelectorAll("[name]:not([name=key])")];

function saved() {
  const settings = JSON.parse(localStorage.getItem(NAME));
  return settings?.version === VERSION ? settings.values : {};
}

export const systemPrompt = () => saved().system ?? "";
export const apiKey = () => sessionStorage.getItem(KEY) ?? "";

/** The fields of a request that were set. */
export function sampling() {
  const { system, ...rest } = saved();
  return rest;
}

function keyField(dialog) {
  const field = dialog.querySelector("[name=key]");
  field.pattern = "\\s*[ -~]*\\s*"; // A browser cannot put other characters in a header.
  field.title = "ASCII characters only.";
  field.value = apiKey();
  return field;
}

export async function editSettings() {
  const key = keyField($("settings"));
  const old = saved();
  for (const field of fields) field.value = old[field.name] ?? "";
  if (!(await ask($("settings")))) return;
  const given = fields.filter((field) => field.value.trim());
  const values = Object.fromEntries(given.map((f) => [f.name, f.type === "number" ? f.valueAsNumber : f.value]));
  localStorage.setItem(NAME, JSON.stringify({ version: VERSION, values }));
  sessionStorage.setItem(KEY, key.value.trim());
}

/** Says whether one was given. */
export async function askForKey() {
  const key = keyField($("key"));
  $("key-note").textContent = apiKey() ? "The server refused that key." : "It is the server's --api-key.";
  if (!(await ask($("key")))) return false;
  sessionStorage.setItem(KEY, key.value.trim());
  return true;
}

$("cancel-settings").onclick = () => $("settings").close();
$("cancel-key").onclick = () => $("key").close();

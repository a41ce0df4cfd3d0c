// The model picker, and what the server says of itself.

import { getJson } from "./api.js";
import { $, element, showProblem } from "./dom.js";

let models = [];

export const chosenModel = () => models.find(({ id }) => id === $("model").value);

export function chooseModel(id) {
  if (models.some((model) => model.id === id)) $("model").value = id;
}

export async function loadModels() {
  try {
    const before = $("model").value;
    models = (await getJson("v1/models")).data.filter(({ task }) => !task || task === "generate");
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
    chooseModel(models.find(({ loaded }) => loaded)?.id);
    chooseModel(before);
    if (!models.length) showProblem("This server has no model that chats. Start it with one: engine serve MODEL");
  } catch (error) {
    showProblem(error.message);
  }
}

export async function showAbout() {
  const { version, details } = await getJson("version").catch(({ message }) => ({ details: { error: message } }));
  const rows = Object.entries({ version, ...details }).filter(([, text]) => text);
  $("about").replaceChildren(...rows.flatMap(([topic, text]) => [element("dt", {}, topic), element("dd", {}, text)]));
}

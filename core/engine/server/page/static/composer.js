// The box in which a message is written. Its draft survives a reload.

import { attachmentItems, readAttachment } from "./attachments.js";
import { $, showProblem } from "./dom.js";
import { chosenModel } from "./models.js";

const DRAFT = "engine.draft";
let attachments = [];

function setAttachments(files) {
  attachments = files;
  const remove = (file) => setAttachments(attachments.filter((other) => other !== file));
  $("attached").replaceChildren(...attachmentItems(attachments, remove));
}

async function attach(files) {
  showProblem("");
  for (const file of files) {
    await readAttachment(file, chosenModel()).then(
      (read) => setAttachments([...attachments, read]),
      (error) => showProblem(error.message),
    );
  }
}

function attachFrom(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attach([...transfer.files]);
}

/** `send` takes the text as it was typed and the attachments, and says whether it sent them. */
export function startComposer(send, stop) {
  const box = $("prompt");
  box.value = sessionStorage.getItem(DRAFT) ?? box.value;
  addEventListener("pagehide", () => sessionStorage.setItem(DRAFT, box.value));
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!send(box.value, attachments)) return;
    box.value = "";
    setAttachments([]);
    box.focus();
  };
  // Stop takes Send's place, so the second click of a double click lands on it.
  $("stop").onclick = (event) => event.detail < 2 && stop();
  box.onkeydown = (event) => {
    const onPhone = matchMedia("(pointer: coarse)").matches; // It has no Shift+Enter.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || onPhone) return;
    event.preventDefault();
    $("composer").requestSubmit();
  };
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
  };
  // Cells copied from a spreadsheet come with a picture of themselves. The text is what is meant.
  box.onpaste = (event) => event.clipboardData.getData("text/plain") || attachFrom(event, event.clipboardData);
  document.ondragover = (event) => event.dataTransfer.types.includes("Files") ? event.preventDefault() : undefined;
  document.ondrop = (event) => attachFrom(event, event.dataTransfer);
}

export function showWriting(writing) {
  $("send").hidden = writing;
  $("stop").hidden = !writing;
}

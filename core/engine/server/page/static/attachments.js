// Files that go with a message: images as { name, url }, and others as { name, text }.

import { button, element } from "./dom.js";

const MOST_BYTES = 20 * 2 ** 20;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export async function readAttachment(file, model) {
  const { name } = file;
  if (file.size > MOST_BYTES) throw new Error(`${name} is over 20 MiB. Attach a smaller file.`);
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    if (model?.images === false) throw new Error(`${model.id} cannot read images. Choose a model that can.`);
    return { name, url: await dataUrl(file) };
  }
  const bytes = await file.arrayBuffer();
  try {
    return { name, text: new TextDecoder("utf-8", { fatal: true }).decode(bytes).replaceAll("\r\n", "\n") };
  } catch {
    throw new Error(`${name} is neither an image nor UTF-8 text. Save it as one of those.`);
  }
}

export function attachmentItems(attachments, onRemove) {
  return attachments.map((file) =>
    element("li", {},
      file.url ? element("img", { src: file.url, alt: file.name }) : file.name,
      onRemove && button("✕", () => onRemove(file), { ariaLabel: `Remove ${file.name}` })));
}

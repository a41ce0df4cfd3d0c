// Files that go with a message: images as { name, url }, and others as { name, text }.

import { button, element } from "./dom.js";

// Every request carries all of a chat's files, and by default the server takes 8 MiB.
const MOST_MIB = { image: 20, text: 4 };
const AS_IT_IS = { types: ["image/gif", "image/jpeg", "image/png", "image/webp"], bytes: 2 ** 20 };
const LONGEST_EDGE = 2048; // Pixels, of any other image.

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function imageUrl(file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Save it as JPEG or PNG.`);
  });
  if (AS_IT_IS.types.includes(file.type) && file.size <= AS_IT_IS.bytes) return dataUrl(file);
  const scale = Math.min(LONGEST_EDGE / Math.max(image.width, image.height), 1);
  const [width, height] = [image.width, image.height].map((edge) => Math.max(Math.round(edge * scale), 1));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height); // JPEG has no transparency.
  pen.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export async function readAttachment(file, model) {
  const { name } = file;
  const kind = file.type.startsWith("image/") && file.type !== "image/svg+xml" ? "image" : "text";
  if (file.size > MOST_MIB[kind] * 2 ** 20) throw new Error(`${name} is over ${MOST_MIB[kind]} MiB. Attach a smaller file.`);
  if (kind === "image") {
    if (model?.images === false) throw new Error(`${model.id} cannot read images. Choose a model that can.`);
    return { name, url: await imageUrl(file) };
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

// The files that are attached to a message. Each has a name, and a `text` or an `image`'s data URL.

const MAX_BYTES = 1 << 20;
const MAX_REDRAWN_PIXELS = 2048 * 2048;

function decode(bytes) {
  const mark = (bytes[0] << 8) | bytes[1];
  const encoding = { 0xfffe: "utf-16le", 0xfeff: "utf-16be" }[mark] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

async function readTextFile(file) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is larger than 1 MiB.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read.`);
  });
  const text = decode(new Uint8Array(bytes));
  if (text === null || text.includes("\0")) throw new Error(`${file.name} is not text in UTF-8 or UTF-16.`);
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

// A picture that is too large for the browser's storage, or of a type that the server does not
// read, becomes a JPEG.
async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as a picture.`);
  });
  if (file.size <= MAX_BYTES && /^image\/(png|jpeg|webp)$/.test(file.type)) {
    return { name: file.name, image: await dataUrlOf(file) };
  }
  const scale = Math.min(Math.sqrt(MAX_REDRAWN_PIXELS / (bitmap.width * bitmap.height)), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return { name: file.name, image: canvas.toDataURL("image/jpeg", 0.9) };
}

export const readFile = (file) => (/^image\/(?!svg)/.test(file.type) ? readImage : readTextFile)(file);

// The message for the model. Pictures come first, and each text has a fence that it cannot close.
export function withFiles(prompt, files) {
  const images = files.filter(({ image }) => image).map(({ image }) => ({ type: "image_url", image_url: { url: image } }));
  const fenced = files.filter(({ image }) => !image).map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  const text = [...fenced, prompt].filter(Boolean).join("\n\n");
  return images.length > 0 ? [...images, { type: "text", text }] : text;
}

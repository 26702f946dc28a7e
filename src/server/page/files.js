// Text files that are attached to a message.

const MAX_BYTES = 1 << 20;

function decode(bytes) {
  const mark = (bytes[0] << 8) | bytes[1];
  const encoding = { 0xfffe: "utf-16le", 0xfeff: "utf-16be" }[mark] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

export async function readTextFile(file) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is larger than 1 MiB.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read.`);
  });
  const text = decode(new Uint8Array(bytes));
  if (text === null || text.includes("\0")) throw new Error(`${file.name} is not text in UTF-8 or UTF-16.`);
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

// The message for the model. Each file has a fence that nothing in it can close.
export function withFiles(prompt, files) {
  const fenced = files.map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...fenced, prompt].filter(Boolean).join("\n\n");
}

// The page's requests. Each failure is an Error whose message is for the reader.

export class KeyError extends Error {}

export const hasKey = () => sessionStorage.getItem("key") !== null;
export const setKey = (key) => sessionStorage.setItem("key", key);

function explain(error) {
  const advice = error.code === "context_length_exceeded" ? " Shorten it, or start a new chat." : "";
  return `${error.message[0].toUpperCase()}${error.message.slice(1)}.${advice}`;
}

async function request(path, options = {}) {
  // A header holds bytes, each written as one character.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const response = await fetch(path, { ...options, headers: { "X-Api-Key": key } }).catch(() => {
    throw new Error("The server cannot be reached. Is gloam serve still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ? explain(error) : `The server answered ${response.status}.`;
  throw new (response.status === 401 ? KeyError : Error)(message);
}

export async function fetchModelNames() {
  return (await (await request("v1/models")).json()).data.map((model) => model.id);
}

// Yields the chunks of a chat completion.
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true, timings_per_token: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection was lost before the answer's end.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(explain(chunk.error));
      yield chunk;
    }
  }
}

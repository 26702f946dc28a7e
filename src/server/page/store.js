// The chats, in the browser's storage. Each has an entry of its own, so that tabs do not overwrite
// each other's. A chat is its settings and its turns, as plain data.

const PREFIX = "chat:";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null; // Another program may once have had this address.
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    throw new Error("This chat is not saved, as the browser's storage is full. Delete some chats.");
  }
}

// It has the settings that were chosen last.
export function newChat() {
  const id = PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, settings: { ...read("chat-settings") }, turns: [] };
}

export function loadChat(id) {
  const chat = id?.startsWith(PREFIX) && read(id);
  return chat?.turns?.length > 0 ? chat : null;
}

// The newest first.
export function listChats() {
  return Object.keys(localStorage).map(loadChat).filter(Boolean).sort((a, b) => b.savedAt - a.savedAt);
}

export const saveChat = (chat) => write(chat.id, { ...chat, savedAt: Date.now() });
export const saveSettings = (settings) => write("chat-settings", settings);
export const deleteChat = (id) => localStorage.removeItem(id);

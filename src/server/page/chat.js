// The conversation and its controls. A turn is a prompt and what came of it, as plain data.
import { KeyError, fetchModelNames, hasKey, setKey, streamChat } from "./client.js";
import { copyOnClick, element, followEnd, setText } from "./dom.js";
import { readFile, withFiles } from "./files.js";
import { renderMarkdown } from "./markdown.js";
import { deleteChat, listChats, loadChat, newChat, saveChat, saveSettings } from "./store.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const hasTouch = matchMedia("(pointer: coarse)").matches;
const follow = followEnd(ui.scroller);

let chat;
let attached = []; // the files of the next message
let running = null; // the AbortController of the last turn, while it is being answered
let frame = 0;

function complain(text) {
  ui.problem.textContent = text;
  ui.problem.hidden = !text;
}

function button(label, properties) {
  return element("button", { type: "button", ...properties }, [label]);
}

function labelOf({ name, image }) {
  return image ? element("img", { src: image, alt: name, title: name }) : name;
}

function figuresOf(timings) {
  if (!timings?.predicted_n) return [];
  const count = (n) => Math.round(n).toLocaleString("en");
  const { predicted_per_second: rate, cache_n: cached, draft_n: drafts } = timings;
  return [
    rate > 0 && `${rate < 100 ? rate.toFixed(1) : count(rate)} tokens/s`,
    `${count(cached)} of ${count(cached + timings.prompt_n)} prompt tokens cached`,
    drafts > 0 && `${count((100 * timings.draft_n_accepted) / drafts)}% of drafts accepted`,
  ].filter(Boolean);
}

function draw(article, turn, isBusy) {
  const part = (selector) => article.querySelector(selector);
  article.setAttribute("aria-busy", isBusy);
  part("details").hidden = !turn.reasoning;
  setText(part("summary"), isBusy && !turn.content ? "Thinking…" : "Reasoning");
  setText(part(".reasoning"), turn.reasoning.trim());
  renderMarkdown(part(".answer"), turn.content);
  setText(part(".note"), turn.note);
  part(".note").hidden = !turn.note;
  part(".note").classList.toggle("failure", turn.failed);
  part(".copy").hidden = !turn.content;
  part(".figures").replaceChildren(...figuresOf(turn.timings).map((text) => element("span", {}, [text])));
}

function drawLast() {
  cancelAnimationFrame(frame);
  frame = 0;
  ui.send.textContent = running ? "Stop" : "Send";
  ui.welcome.hidden = chat.turns.length > 0;
  if (chat.turns.length > 0) draw(ui.turns.lastElementChild, chat.turns.at(-1), running !== null);
  follow();
}

// Enter submits the form, unless there is a reason to wait.
function submitOnEnter(textarea, mustWait = () => false) {
  textarea.onkeydown = (event) => {
    // Safari ends an input method's composition before the Enter that confirms it, which has code 229.
    const composes = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composes || hasTouch) return;
    event.preventDefault();
    if (!mustWait()) textarea.form.requestSubmit();
  };
}

function allowEditing(article, turn) {
  const [sent, editor] = article.querySelectorAll(".sent, .editor");
  const [opener, text] = article.querySelectorAll(".edit, textarea");
  const setEditing = (isEditing) => {
    sent.hidden = isEditing;
    editor.hidden = !isEditing;
    text.value = turn.prompt;
    (isEditing ? text : opener).focus();
  };
  opener.onclick = () => setEditing(true);
  editor.onreset = () => setEditing(false);
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (text.value.trim() || turn.files.length > 0) askAgain(turn, text.value.trimEnd());
  };
  submitOnEnter(text);
}

function show(turn) {
  const article = ui.turn.content.firstElementChild.cloneNode(true);
  article.querySelector(".files").append(...turn.files.map((file) => element("span", {}, [labelOf(file)])));
  article.querySelector(".prompt").textContent = turn.prompt;
  article.querySelector(".retry").onclick = () => askAgain(turn);
  allowEditing(article, turn);
  copyOnClick(article.querySelector(".copy"), () => turn.content);
  draw(article, turn, false);
  ui.turns.append(article);
  follow(true);
}

function drawChats() {
  const rows = listChats().map(({ id, turns: [{ prompt, files }] }) => {
    const title = prompt.trim().slice(0, 100) || files[0].name;
    const onclick = () => {
      if (id !== chat.id) open(loadChat(id) ?? newChat());
      showMenu(false);
      focusPrompt();
    };
    return element("div", { ariaCurrent: id === chat.id }, [
      button(title, { className: "title", dir: "auto", onclick }),
      button("×", { className: "delete", ariaLabel: `Delete ${title}`, onclick: () => remove(id, title) }),
    ]);
  });
  ui.chats.replaceChildren(...rows);
}

function drawAttached() {
  const chips = attached.map((file) => {
    const onclick = () => {
      attached = attached.filter((other) => other !== file);
      drawAttached();
    };
    return element("span", {}, [labelOf(file), button("×", { ariaLabel: `Remove ${file.name}`, onclick })]);
  });
  ui.attached.replaceChildren(...chips);
}

// If the server no longer has the chat's model, its first takes that place.
function drawModel() {
  ui.model.value = chat.settings.model;
  ui.model.selectedIndex = Math.max(ui.model.selectedIndex, 0);
}

function showMenu(isShown) {
  ui.menu.ariaExpanded = isShown;
}

// An answer that is still coming is saved as one that was stopped.
function save() {
  const turns = chat.turns.map((turn) => (running && turn === chat.turns.at(-1) ? { ...turn, note: "Stopped." } : turn));
  try {
    if (turns.length > 0) saveChat({ ...chat, turns });
  } catch (error) {
    complain(error.message);
  }
  drawChats();
}

function stop() {
  if (!running) return;
  running.abort();
  chat.turns.at(-1).note = ui.status.textContent = "Stopped.";
  running = null;
  save();
  drawLast();
}

function open(next) {
  stop();
  chat = next;
  sessionStorage.setItem("chat", chat.id);
  ui.turns.replaceChildren();
  chat.turns.forEach(show);
  drawLast();
  drawChats();
  drawModel();
}

function remove(id, title) {
  if (!confirm(`Delete "${title}"?`)) return;
  if (id === chat.id) open(newChat());
  deleteChat(id);
  drawChats();
}

function changeSettings(settings) {
  chat.settings = settings;
  try {
    saveSettings(settings);
  } catch (error) {
    complain(error.message);
  }
  save();
}

// A prompt that was refused is left out, or one that is too long would spoil the rest of the chat.
function requestFor(prompt, files) {
  const { system, ...settings } = chat.settings;
  const history = chat.turns
    .filter((turn) => turn.content || !turn.failed)
    .flatMap((turn) => [
      { role: "user", content: withFiles(turn.prompt, turn.files) },
      { role: "assistant", content: turn.content, reasoning_content: turn.reasoning },
    ]);
  const opening = system ? [{ role: "system", content: system }] : [];
  return {
    ...settings,
    model: ui.model.value || undefined,
    thinking: ui.think.checked ? undefined : { type: "disabled" },
    messages: [...opening, ...history, { role: "user", content: withFiles(prompt, files) }],
  };
}

function take(turn, { choices: [choice], timings }, maxTokens) {
  turn.reasoning += choice.delta.reasoning_content ?? "";
  turn.content += choice.delta.content ?? "";
  turn.timings = timings;
  if (choice.finish_reason === "length") {
    const isCapped = timings.predicted_n === maxTokens;
    turn.note = isCapped ? "Cut off by the setting Max tokens." : "The context is full. Start a new chat.";
  }
  frame ||= requestAnimationFrame(drawLast);
}

async function ask(prompt, files) {
  const body = requestFor(prompt, files);
  const turn = { prompt, files, reasoning: "", content: "", note: "", failed: false };
  const { signal } = (running = new AbortController());
  complain("");
  chat.settings.model = body.model;
  chat.turns.push(turn);
  save();
  show(turn);
  drawLast();
  ui.status.textContent = "Answering";
  try {
    for await (const chunk of streamChat(body, signal)) take(turn, chunk, body.max_tokens);
  } catch (error) {
    if (!signal.aborted) Object.assign(turn, { failed: true, note: error.message });
    if (error instanceof KeyError) askForKey();
  }
  if (signal.aborted) return;
  running = null;
  save();
  drawLast();
  ui.status.textContent = turn.note || turn.content;
}

function focusPrompt() {
  if (!hasTouch) ui.prompt.focus(); // on a phone the keyboard would cover the answer
}

// Later turns are not lost: they stay in this chat, and a new one branches off.
function askAgain(turn, prompt = turn.prompt) {
  const id = turn === chat.turns.at(-1) ? chat.id : newChat().id;
  open({ ...chat, id, turns: chat.turns.slice(0, chat.turns.indexOf(turn)) });
  ask(prompt, turn.files);
  focusPrompt();
}

async function attach(files) {
  const results = await Promise.allSettled([...files].map(readFile));
  attached.push(...results.flatMap(({ value }) => value ?? []));
  complain(results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
  drawAttached();
}

function askForKey() {
  ui["login-hint"].textContent = hasKey()
    ? "That key was refused. Try another."
    : "It is the one given to gloam serve as --api-key. Only this tab keeps it.";
  ui.key.value = "";
  if (!ui.login.open) ui.login.showModal();
}

// Whether the server has let the page in.
async function connect() {
  try {
    ui.model.replaceChildren(...(await fetchModelNames()).map((name) => new Option(name, name)));
    drawModel();
    complain("");
    return true;
  } catch (error) {
    complain(error.message);
    if (error instanceof KeyError) askForKey();
    return false;
  }
}

function fitPrompt() {
  ui.prompt.style.height = "auto";
  ui.prompt.style.height = `${ui.prompt.scrollHeight}px`;
}

ui.prompt.oninput = fitPrompt;
submitOnEnter(ui.prompt, () => running);

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  if (running) {
    stop();
  } else if (ui.prompt.value.trim() || attached.length > 0) {
    ask(ui.prompt.value.trimEnd(), attached.splice(0));
    ui.prompt.value = "";
    drawAttached();
    fitPrompt();
  }
  focusPrompt();
};

ui.attach.onclick = () => ui.picker.click();

ui.picker.onchange = () => {
  attach(ui.picker.files);
  ui.picker.value = ""; // so that the same file can be chosen again
};

document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(event.dataTransfer.files);
};

// A copied screenshot comes as a file. What is copied from a document comes as text too.
ui.prompt.onpaste = (event) => {
  if (event.clipboardData.files.length === 0 || event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};

ui.new.onclick = () => {
  open(newChat());
  showMenu(false);
  focusPrompt();
};

ui.menu.onclick = () => showMenu(ui.menu.ariaExpanded === "false");
ui.model.onchange = () => changeSettings({ ...chat.settings, model: ui.model.value });

const fields = [...ui.fields.querySelectorAll("[name]")];

ui.configure.onclick = () => {
  for (const field of fields) field.value = chat.settings[field.name] ?? "";
  ui.settings.showModal();
};

ui.fields.onsubmit = () => {
  const given = fields
    .filter(({ value }) => value.trim())
    .map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
  changeSettings({ model: chat.settings.model, ...Object.fromEntries(given) });
};

ui.login.onsubmit = async () => {
  setKey(ui.key.value.trim());
  if ((await connect()) && chat.turns.at(-1)?.failed && !running) askAgain(chat.turns.at(-1));
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !ui.settings.open) stop();
});

// Another tab has saved or deleted a chat.
addEventListener("storage", ({ key }) => {
  if (key === chat.id && !running) open(loadChat(key) ?? newChat());
  else drawChats();
});

// A phone may discard a hidden tab without another word.
document.onvisibilitychange = () => running && save();

open(loadChat(sessionStorage.getItem("chat")) ?? newChat());
connect();

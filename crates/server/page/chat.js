// The conversation and the controls around it.

import { Api } from "./api.js";
import { setting } from "./dom.js";
import { Turn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const [message, scroller] = [$("message"), $("scroller")];
const savedModel = setting("localStorage", "model");
const savedSystem = setting("localStorage", "system");
// On a touch screen Enter adds a line, and taking the focus would raise the keyboard.
const touch = matchMedia("(pointer: coarse)");
const api = new Api(askForKey);

let turns = [];
// The AbortController of the reply being written.
let running = null;
// Whether the view keeps to the end of the conversation.
let following = true;

async function send(question, replaced) {
  const controller = new AbortController();
  const conversation = turns;
  setRunning(controller);
  showError("");
  $("announcer").textContent = "";
  let turn, failure;
  try {
    if (!$("model").value) await loadModels();
    const model = $("model").value;
    controller.signal.throwIfAborted();
    if (replaced) conversation.pop().node.remove();
    const messages = messagesFor(question);
    turn = new Turn(question, model);
    $("turns").append(turn.node);
    following = true;
    for await (const chunk of api.chat(model, messages, controller.signal)) turn.receive(chunk);
  } catch (error) {
    failure = error;
  }
  if (conversation !== turns) return;

  setRunning(null);
  const stopped = failure && controller.signal.aborted;
  if (failure && !stopped) showError(failure.message);
  if (failure && (!turn || turn.isEmpty)) {
    // Nothing came, so everything goes back to how it was.
    turn?.node.remove();
    if (replaced) keep(replaced);
    else setMessage(message.value ? `${question}\n\n${message.value}` : question);
    return;
  }
  const interruption = failure && (stopped ? "Stopped" : "Incomplete");
  turn.end(interruption, () => {
    if (running) return;
    send(question, turn);
    focusMessage();
  });
  keep(turn);
  $("announcer").textContent = interruption ?? "The reply is complete";
}

function keep(turn) {
  turns.push(turn);
  if (!turn.node.isConnected) $("turns").append(turn.node);
}

function messagesFor(question) {
  const system = $("system").value.trim();
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
}

async function loadModels() {
  const names = await api.chatModels();
  if (names.length === 0) throw new Error("None of this server's models can chat.");
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === savedModel.get())));
}

function askForKey(refused) {
  const dialog = $("key-dialog");
  $("key-reason").textContent = refused
    ? "The server refused that key. Enter another."
    : "This server needs a key. It is kept until you close the tab.";
  $("key").value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const answer = () => resolve(dialog.returnValue === "use" ? $("key").value.trim() : null);
    dialog.addEventListener("close", answer, { once: true });
  });
}

function setRunning(controller) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = running !== null;
  $("stop").hidden = running === null;
  if (onButton) focusMessage();
}

function showError(text) {
  $("error").textContent = text;
  $("error").hidden = !text;
}

function focusMessage() {
  if (!touch.matches) message.focus();
}

function setMessage(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function markSystemPrompt() {
  $("show-system").classList.toggle("in-use", $("system").value.trim() !== "");
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = message.value;
  if (running || !question.trim()) return;
  setMessage("");
  send(question);
});
message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  // Safari ends a composition before this event, and tells only by the key code.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing) return;
  if (touch.matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

$("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("key-dialog").open) running?.abort();
});

$("new-chat").addEventListener("click", () => {
  running?.abort();
  setRunning(null);
  turns = [];
  $("turns").replaceChildren();
  showError("");
  focusMessage();
});

$("model").addEventListener("change", () => savedModel.set($("model").value));
$("show-system").addEventListener("click", () => {
  const show = $("system-panel").hidden;
  $("system-panel").hidden = !show;
  $("show-system").setAttribute("aria-expanded", show);
  if (show) $("system").focus();
});
$("system").addEventListener("input", () => {
  savedSystem.set($("system").value);
  markSystemPrompt();
});

// Scrolling up lets go of the end, and scrolling back to it holds on again.
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});
// Whoever opens the reasoning of a finished reply wants to read it from the top.
scroller.addEventListener("click", (event) => {
  if (!running && event.target.closest("summary")) following = false;
});
const resized = new ResizeObserver(() => {
  if (!following) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
});
resized.observe($("turns"));
resized.observe(scroller);

$("system").value = savedSystem.get();
markSystemPrompt();
loadModels().catch((error) => showError(error.message));

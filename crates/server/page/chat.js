// The conversation and the controls around it.

import { Tray, content } from "./attachments.js";
import { $, onEscape, setting, submitOnEnter, touch } from "./dom.js";
import { api, loadModels, offerModels } from "./server.js";
import { Turn } from "./turn.js";

const [message, scroller] = [$("message"), $("scroller")];
const savedSystem = setting("localStorage", "system");
const tray = new Tray({ list: $("unsent"), attach: $("attach"), input: $("files"), message });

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
    if (!model) throw new Error("None of this server's models can chat.");
    const messages = await messagesFor(question, replaced ? conversation.slice(0, -1) : conversation);
    controller.signal.throwIfAborted();
    if (replaced) conversation.pop().node.remove();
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
    if (!replaced) {
      setMessage([question.text, message.value].filter(Boolean).join("\n\n"));
      tray.putBack(question.attachments);
    } else if (turn) keep(replaced);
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

async function messagesFor(question, earlier) {
  const system = $("system").value.trim();
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of earlier) {
    messages.push({ role: "user", content: await content(turn.question) }, { role: "assistant", content: turn.answer });
  }
  return [...messages, { role: "user", content: await content(question) }];
}

function attach(files) {
  showError(tray.add(files));
  focusMessage();
}

function setRunning(controller) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = running !== null;
  $("stop").hidden = running === null;
  if (onButton) focusMessage();
}

export function showError(text) {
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
  if (running || (!message.value.trim() && tray.isEmpty)) return;
  const question = { text: message.value, attachments: tray.take() };
  setMessage("");
  send(question);
});
message.addEventListener("input", fitMessage);
submitOnEnter(message);
tray.listen($("chat"), attach);

$("stop").addEventListener("click", () => running?.abort());
onEscape($("chat"), () => running?.abort());

$("new-chat").addEventListener("click", () => {
  running?.abort();
  setRunning(null);
  turns.flatMap((turn) => turn.question.attachments).forEach((attachment) => attachment.release());
  turns = [];
  $("turns").replaceChildren();
  showError("");
  focusMessage();
});

offerModels($("model"), "chat", setting("localStorage", "model"), (model) => tray.offer(model?.capabilities));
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

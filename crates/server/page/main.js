// The tabs. One is offered for each task that the server has a model for.

import { showError } from "./chat.js";
import { $, touch } from "./dom.js";
import "./images.js";
import { loadModels, onModels } from "./server.js";

const TASKS = ["chat", "images"];
const tab = (task) => $(`${task}-tab`);

function show(chosen) {
  for (const task of TASKS) {
    $(task).hidden = $(`${task}-controls`).hidden = task !== chosen;
    tab(task).setAttribute("aria-selected", task === chosen);
    tab(task).tabIndex = task === chosen ? 0 : -1;
  }
}

for (const task of TASKS) tab(task).addEventListener("click", () => show(task));
$("tabs").addEventListener("keydown", (event) => {
  const offered = TASKS.filter((task) => !tab(task).hidden);
  const at = offered.findIndex((task) => !$(task).hidden);
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
  if (to === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  const task = offered.at(to % offered.length);
  show(task);
  tab(task).focus();
});

onModels(({ chat, images }) => {
  $("tabs").hidden = images.length === 0;
  tab("chat").hidden = chat.length === 0;
  if (chat.length > 0 || images.length === 0) return;
  show("images");
  if (!touch.matches) $("prompt").focus();
});

show("chat");
loadModels().catch((error) => showError(error.message));

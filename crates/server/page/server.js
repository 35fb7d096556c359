// What the tabs share: the API with its key, and the list of models.

import { Api } from "./api.js";
import { $ } from "./dom.js";

export const api = new Api(askForKey);
const listeners = [];

// `listener` gets the models that `chat` and those that make `images`, whenever they are fetched.
export function onModels(listener) {
  listeners.push(listener);
}

export async function loadModels() {
  const models = await api.models();
  const chat = models.filter((model) => model.capabilities?.chat !== false);
  const images = models.filter((model) => model.capabilities?.image_generation);
  for (const listener of listeners) listener({ chat, images });
  if (chat.length + images.length === 0) throw new Error("None of this server's models can chat or make images.");
}

// Keeps a <select> filled with the models for a task, and tells `chosen` of each choice.
export function offerModels(select, task, saved, chosen) {
  let models = [];
  const tell = () => chosen(models.find((model) => model.id === select.value));
  onModels((all) => {
    models = all[task];
    select.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === saved.get())));
    tell();
  });
  select.addEventListener("change", () => {
    saved.set(select.value);
    tell();
  });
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

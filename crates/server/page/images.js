// The tab that makes images.

import { Tray } from "./attachments.js";
import { $, button, element, onEscape, setting, submitOnEnter } from "./dom.js";
import { api, offerModels } from "./server.js";

// An estimate from less than this much work would jump about.
const MIN_DONE = 0.02;
const MIN_SECONDS = 1;

const tray = new Tray({ list: $("inputs"), attach: $("add-pictures"), input: $("image-files"), message: $("prompt") });

// The AbortController of the request under way.
let running = null;

async function generate() {
  const controller = new AbortController();
  setRunning(controller);
  showError("");
  $("progress").removeAttribute("value");
  $("stage").textContent = "Waiting for the model";
  announce("Started");
  const timeLeft = estimator();
  let made = 0;
  try {
    const fields = await requestFields();
    for await (const event of api.images(fields, controller.signal)) {
      if (event.type === "pewter.progress") {
        const which = fields.n > 1 && `Image ${event.index + 1} of ${fields.n}`;
        const stage = [which, event.stage, timeLeft(event.done)].filter(Boolean).join(" · ");
        $("progress").value = event.done;
        $("stage").textContent = stage.charAt(0).toUpperCase() + stage.slice(1);
      } else if (event.b64_json) {
        // The newest request comes first, with its images in order.
        $("results").insertBefore(result(fields.prompt, event), $("results").children[made] ?? null);
        made += 1;
        announce(fields.n > 1 ? `Image ${made} of ${fields.n} is ready` : "The image is ready");
      }
    }
  } catch (error) {
    announce(controller.signal.aborted ? "Cancelled" : "");
    if (!controller.signal.aborted) showError(error.message);
  }
  setRunning(null);
}

// What is left empty is left to the model.
async function requestFields() {
  const number = (id) => ($(id).value === "" ? undefined : $(id).valueAsNumber);
  const fields = {
    model: $("image-model").value,
    prompt: $("prompt").value,
    size: $("size").value.match(/\d+/g)?.join("x"),
    steps: number("steps"),
    seed: number("seed"),
    n: number("count"),
  };
  const parts = await Promise.all(tray.waiting.map((picture) => picture.part()));
  return parts.length > 0 ? { ...fields, images: parts.map((part) => ({ image_url: part.image_url.url })) } : fields;
}

// Times from the first report, so that a wait in the queue does not count as work.
function estimator() {
  let first;
  return (done) => {
    const now = performance.now() / 1000;
    first ??= { now, done };
    const [spent, gained] = [now - first.now, done - first.done];
    if (spent < MIN_SECONDS || gained < MIN_DONE) return "";
    const seconds = Math.ceil((spent * (1 - done)) / gained);
    return `about ${seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} left`;
  };
}

function result(prompt, { b64_json, seed, size }) {
  const text = atob(b64_json);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  const file = new File([bytes], `pewter-${seed}.png`, { type: "image/png" });
  const url = URL.createObjectURL(file);
  const picture = Object.assign(element("img"), { src: url, alt: prompt });
  // A screen reader has it from the picture.
  const caption = Object.assign(element("p", null, prompt), { title: prompt, dir: "auto", ariaHidden: "true" });
  const edit = button("Edit", () => {
    attach([file]);
    $("prompt").focus();
  });
  const download = Object.assign(element("a", null, "Download"), { href: url, download: file.name });
  edit.ariaLabel = `Edit the image with seed ${seed}`;
  download.ariaLabel = `Download the image with seed ${seed}`;
  const facts = element("div", "facts", element("span", null, `Seed ${seed} · ${size}`), edit, download);
  return element("li", null, picture, caption, facts);
}

function attach(files) {
  showError(tray.add(files));
}

function setRunning(controller) {
  const onButton = [$("generate"), $("cancel")].includes(document.activeElement);
  running = controller;
  $("generate").hidden = running !== null;
  $("cancel").hidden = $("working").hidden = running === null;
  if (onButton) $(running ? "cancel" : "generate").focus();
}

function showError(text) {
  $("image-error").textContent = text;
  $("image-error").hidden = !text;
}

function announce(text) {
  $("image-announcer").textContent = text;
}

$("image-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) generate();
});
submitOnEnter($("prompt"));
$("cancel").addEventListener("click", () => running?.abort());
onEscape($("images"), () => running?.abort());

tray.offer({ vision: true });
tray.listen($("images"), attach);
offerModels($("image-model"), "images", setting("localStorage", "image-model"), (model) => {
  $("inputs-use").textContent = model?.capabilities.image_references
    ? "Optional: pictures to edit, or to take things from."
    : "Optional: one picture to start from.";
});

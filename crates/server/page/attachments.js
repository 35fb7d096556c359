// Pictures and recordings: those that wait to be sent, and how each is shown.

import { button, element } from "./dom.js";

// As base64, a larger file would not fit in a request.
const MAX_MEGABYTES = 45;
const KINDS = [
  {
    capability: "vision",
    plural: "pictures",
    types: ["image/png", "image/jpeg", "image/webp", "image/gif"],
    extensions: [".png", ".jpg", ".jpeg", ".webp", ".gif"],
    formats: "PNG, JPEG, WebP or GIF",
    preview: (name) => Object.assign(element("img"), { alt: name }),
    part: (url) => ({ type: "image_url", image_url: { url } }),
  },
  {
    capability: "audio",
    plural: "recordings",
    types: ["audio/wav", "audio/mpeg", "audio/flac", "audio/ogg", "audio/mp4"],
    extensions: [".wav", ".mp3", ".flac", ".ogg", ".oga", ".m4a"],
    formats: "WAV, MP3, FLAC, Ogg or M4A",
    preview: (name) => Object.assign(element("audio"), { controls: true, ariaLabel: name }),
    part: (url, name) => ({
      type: "input_audio",
      input_audio: { data: url.slice(url.lastIndexOf(",") + 1), format: name.split(".").pop().toLowerCase() },
    }),
  },
];

class Attachment {
  #file;
  #kind;
  #part;

  constructor(file, kind) {
    this.name = file.name;
    this.#file = file;
    this.#kind = kind;
    this.url = URL.createObjectURL(file);
  }

  preview() {
    return Object.assign(this.#kind.preview(this.name), { src: this.url, title: this.name });
  }

  // Read once, so that later turns do not depend on the file.
  async part() {
    return (this.#part ??= this.#kind.part(await dataUrl(this.#file), this.name));
  }

  release() {
    URL.revokeObjectURL(this.url);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Remove it and attach it again.`));
    reader.readAsDataURL(file);
  });
}

// The content of a user's message, as the API takes it.
export async function content({ text, attachments }) {
  if (attachments.length === 0) return text;
  const parts = await Promise.all(attachments.map((attachment) => attachment.part()));
  return text ? [...parts, { type: "text", text }] : parts;
}

// The attachments of the next request.
export class Tray {
  #waiting = [];
  #kinds = [];
  #nodes;

  // `nodes` has the `list` of previews, the `attach` button, its file `input`, and the `message` box.
  constructor(nodes) {
    this.#nodes = nodes;
  }

  get isEmpty() {
    return this.#waiting.length === 0;
  }

  get waiting() {
    return [...this.#waiting];
  }

  // Calls `attach` with the files that are chosen, pasted, or dropped while `panel` is the one in view.
  listen(panel, attach) {
    const { attach: choose, input, message } = this.#nodes;
    choose.addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      attach(input.files);
      // Or choosing the same file again would be no change.
      input.value = "";
    });
    message.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs put a picture of the copied text beside it.
      if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      attach(files);
    });
    // Left to itself, the browser would open a dropped file in place of the page.
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (panel.hidden || !event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        panel.classList.toggle("dropping", type === "dragover");
        if (type === "drop") attach(event.dataTransfer.files);
      });
    }
  }

  offer(capabilities) {
    this.#kinds = KINDS.filter((kind) => capabilities?.[kind.capability]);
    const { attach, input } = this.#nodes;
    attach.hidden = this.#kinds.length === 0;
    attach.title = `Attach ${this.#kinds.map((kind) => kind.plural).join(" or ")}`;
    input.accept = this.#kinds.flatMap((kind) => [...kind.types, ...kind.extensions]).join(",");
  }

  // Returns why any of them were left out.
  add(files) {
    const faults = [...files].map((file) => this.#addFile(file));
    this.#draw();
    return faults.filter(Boolean).join(" ");
  }

  take() {
    const taken = this.#waiting.splice(0);
    this.#draw();
    return taken;
  }

  putBack(attachments) {
    this.#waiting.unshift(...attachments);
    this.#draw();
  }

  #addFile(file) {
    const name = file.name.toLowerCase();
    const kind = this.#kinds.find(
      ({ types, extensions }) => types.includes(file.type) || extensions.some((end) => name.endsWith(end)),
    );
    if (!kind) {
      const taken = this.#kinds.map(({ plural, formats }) => `${plural} (${formats})`).join(" and ");
      return `${file.name} was not attached: this model takes ${taken || "only text"}.`;
    }
    if (file.size > MAX_MEGABYTES * 1e6) return `${file.name} was not attached: it is over ${MAX_MEGABYTES} MB.`;
    this.#waiting.push(new Attachment(file, kind));
  }

  #draw() {
    const item = (attachment) => {
      const remove = button("×", () => {
        this.#waiting = this.#waiting.filter((other) => other !== attachment);
        attachment.release();
        this.#draw();
        this.#nodes.message.focus();
      });
      remove.title = remove.ariaLabel = `Remove ${attachment.name}`;
      return element("li", null, attachment.preview(), remove);
    };
    this.#nodes.list.replaceChildren(...this.#waiting.map(item));
  }
}

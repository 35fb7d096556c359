// The calls that the page makes. Their URLs are relative, so a proxy may put it under a prefix.

import { setting } from "./dom.js";

const DONE = "[DONE]";
const apiKey = setting("sessionStorage", "key");

export class Api {
  #askForKey;

  // `askForKey(refused)` resolves to a key, or to nothing if the user declines.
  constructor(askForKey) {
    this.#askForKey = askForKey;
  }

  async models() {
    return (await (await this.#fetch("v1/models", {})).json()).data;
  }

  // Yields the chunks of a streamed reply, and throws unless the server ends it properly.
  async *chat(model, messages, signal) {
    const fields = { model, messages, stream_options: { include_usage: true } };
    for await (const chunk of this.#events("v1/chat/completions", fields, signal)) {
      if (chunk === DONE) return;
      yield chunk;
    }
    throw new Error("The connection closed before the reply was complete.");
  }

  // Yields the events of progress and the images, and throws unless all `fields.n` of those come.
  async *images(fields, signal) {
    const url = fields.images ? "v1/images/edits" : "v1/images/generations";
    let made = 0;
    for await (const event of this.#events(url, { ...fields, progress: true }, signal)) {
      if (event.b64_json) made += 1;
      yield event;
    }
    if (made < fields.n) throw new Error("The connection closed before the images were complete.");
  }

  async *#events(url, fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true });
    const headers = { "Content-Type": "application/json" };
    const response = await this.#fetch(url, { method: "POST", headers, body, signal });
    for await (const line of lines(response.body)) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      const event = data === DONE ? DONE : JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }

  async #fetch(url, options) {
    for (;;) {
      const key = apiKey.get();
      const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
      const response = await fetch(url, { ...options, headers }).catch(() => {
        throw new Error("The server cannot be reached. Check that it is running, then send again.");
      });
      if (response.ok) return response;
      if (response.status !== 401) throw new Error(await describeFailure(response));
      apiKey.set((await this.#askForKey(key !== "")) ?? "");
      if (!apiKey.get()) throw new Error("This server needs an API key. Send again to enter one.");
    }
  }
}

// A proxy's errors are not in the API's shape.
async function describeFailure(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`.trim() + ".";
}

// Yields the complete lines of a body, up to its end or the loss of the connection.
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  try {
    for (;;) {
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      const pieces = value.split("\n");
      pieces[0] = partial + pieces[0];
      partial = pieces.pop();
      yield* pieces;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

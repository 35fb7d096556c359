// One message of the user's and the reply to it, as shown on the page.

import { button, copyButton, element } from "./dom.js";
import { Markdown } from "./markdown.js";

// A rate over less time than this says more about the network than about the model.
const SHORTEST_TIMING_MS = 50;

// Markdown that is received at any pace and drawn once a frame.
class Section {
  text = "";
  #undrawn = "";
  #markdown;

  constructor(className) {
    this.node = element("div", `markdown ${className}`);
    this.node.dir = "auto";
    this.#markdown = new Markdown(this.node);
  }

  receive(text) {
    this.text += text;
    this.#undrawn += text;
  }

  draw(isLast) {
    this.#markdown.write(this.#undrawn);
    this.#undrawn = "";
    if (isLast) this.#markdown.end();
  }
}

export class Turn {
  #answer = new Section("answer");
  #reasoning = new Section("thoughts");
  #summary = element("summary");
  #details = element("details", "reasoning", this.#summary, this.#reasoning.node);
  #figures = element("span", "figures");
  #footer = element("div", "reply-footer", this.#figures);
  #reply = element("article", "reply", this.#details, this.#answer.node, this.#footer);
  #model;
  #frame = null;
  #pieces = 0;
  #firstAt = 0;
  #lastAt = 0;
  #usage = null;
  #finish = null;

  // `question` has the `text` and the `attachments` of the user's message.
  constructor(question, model) {
    this.question = question;
    this.#model = model;
    const bubble = element("article", "question", question.text);
    bubble.hidden = !question.text;
    const previews = question.attachments.map((attachment) => element("li", null, attachment.preview()));
    bubble.dir = "auto";
    bubble.setAttribute("aria-label", "You");
    this.#reply.setAttribute("aria-label", model);
    this.#reply.setAttribute("aria-busy", "true");
    this.#details.hidden = true;
    this.node = element("div", "turn", element("ul", "attachments", ...previews), bubble, this.#reply);
  }

  get answer() {
    return this.#answer.text;
  }

  get isEmpty() {
    return this.#pieces === 0;
  }

  receive(chunk) {
    const { delta, finish_reason } = chunk.choices?.[0] ?? {};
    this.#usage = chunk.usage ?? this.#usage;
    this.#finish = finish_reason ?? this.#finish;
    const answer = delta?.content ?? "";
    const reasoning = delta?.reasoning_content ?? "";
    if (!answer && !reasoning) return;
    this.#answer.receive(answer);
    this.#reasoning.receive(reasoning);
    this.#lastAt = performance.now();
    if (this.#pieces++ === 0) this.#firstAt = this.#lastAt;
    this.#frame ??= requestAnimationFrame(() => this.#draw(false));
  }

  // `interruption` says why the reply ended early, if it did.
  end(interruption, retry) {
    cancelAnimationFrame(this.#frame);
    this.#draw(true);
    this.#reply.removeAttribute("aria-busy");
    const note = interruption ?? (this.#finish === "length" ? "Cut off at the length limit" : null);
    if (note) this.#footer.prepend(element("span", "note", note));
    const again = button("Retry", retry);
    again.classList.add("retry");
    this.#footer.append(element("span", "actions", copyButton("Copy the reply", () => this.answer), again));
  }

  #draw(isLast) {
    this.#frame = null;
    this.#reasoning.draw(isLast);
    this.#answer.draw(isLast);
    this.#details.hidden = !this.#reasoning.text;
    this.#summary.textContent = isLast || this.answer ? "Reasoning" : "Reasoning…";

    // Until the server gives its count, a piece stands for a token, which it nearly always is.
    const tokens = this.#usage?.completion_tokens ?? this.#pieces;
    const figures = [this.#model, `${this.#usage ? "" : "~"}${tokens} ${tokens === 1 ? "token" : "tokens"}`];
    const elapsed = this.#lastAt - this.#firstAt;
    if (elapsed >= SHORTEST_TIMING_MS) figures.push(`${((1000 * (tokens - 1)) / elapsed).toFixed(1)} tokens/s`);
    this.#figures.textContent = figures.join(" · ");
  }
}

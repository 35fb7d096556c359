// Follows the set-up in docs/serving.md, which defines `model` and `pewter`.
import { createAnthropic } from "@ai-sdk/anthropic";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const read = tool({
  description: "Reads a note.",
  inputSchema: z.object({ name: z.string() }),
  execute: ({ name }) => (name === "note" ? process.argv[2] : "There is no such note."),
});
const anthropic = createAnthropic({ baseURL: "http://localhost:8080/v1", apiKey: "none" });
const turn = { tools: { read }, stopWhen: stepCountIs(2), prompt: "What does the note say?" };

for (const each of [model, anthropic("local")]) {
  for (const run of [generateText, streamText]) {
    const last = (await (await run({ ...turn, model: each })).steps).at(-1);
    console.log(last.reasoningText.trim(), "|", last.text);
  }
}
for (const openai of [{ store: false }, { reasoningSummary: "auto", forceReasoning: true }]) {
  const last = (await streamText({ ...turn, model, providerOptions: { openai } }).steps).at(-1);
  console.log(last.reasoningText.trim(), "|", last.text);
}

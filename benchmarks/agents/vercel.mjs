// The task through the Vercel AI SDK. It speaks the Responses API, and sends earlier items back by reference.
import { createOpenAI } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const task = JSON.parse(process.argv[2]);
const provider = createOpenAI({ baseURL: `${process.argv[3]}/v1`, apiKey: "unused" });
const calls = [];

const tools = task.functions.map(({ name, description, parameters }, index) => {
  const execute = async (input) => {
    calls.push(...Object.values(input));
    return task.results[index];
  };
  return [name, tool({ description, inputSchema: jsonSchema(parameters), execute })];
});
const reply = streamText({
  model: provider("model"),
  prompt: task.question,
  tools: Object.fromEntries(tools),
  temperature: 0,
  stopWhen: stepCountIs(5),
});
const answer = await reply.text;
console.log(JSON.stringify({ calls, answer }));

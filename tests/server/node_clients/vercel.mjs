// A tool loop in the Vercel AI SDK. Prints what happened, as JSON.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { baseURL, stream, options } = JSON.parse(process.argv[2]);
const sent = [];
const provider = createOpenAI({
  baseURL,
  apiKey: process.env.ENGINE_API_KEY,
  fetch: (url, request) => {
    sent.push(JSON.parse(request.body));
    return fetch(url, request);
  },
});
const result = await (stream ? streamText : generateText)({
  model: provider("m"),
  prompt: "What is the weather in Paris?",
  tools: {
    get_weather: tool({
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => `Fog in ${city}`,
    }),
  },
  providerOptions: { openai: options },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
  onError: ({ error }) => {
    throw error;
  },
});
const usage = (await result.steps).map((step) => step.usage);
console.log(JSON.stringify({ text: await result.text, usage, sent }));

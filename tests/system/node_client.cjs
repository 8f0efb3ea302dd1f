// Prints what the openai client for Node.js gets from the gateway whose URL is the argument.
const OpenAI = require("openai");

async function main() {
  const client = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "right", maxRetries: 0 });
  const request = { model: "demo", messages: [{ role: "user", content: "Hello" }], max_tokens: 8 };
  const unstreamed = await client.chat.completions.create(request);
  const streamed = await client.chat.completions.stream(request).finalChatCompletion();
  const refusal = await client.withOptions({ apiKey: "wrong" }).chat.completions.create(request).catch((e) => e);
  console.log(JSON.stringify({
    models: (await client.models.list()).data.map((model) => model.id),
    unstreamed: unstreamed.choices[0].message.content,
    streamed: streamed.choices[0].message.content,
    refusal: refusal.constructor.name,
  }));
}

main();

// Uses only what openapi-typescript has generated. tsc checks it, and Node runs it.
import createClient from "openapi-fetch";
import type { paths } from "./api.d.ts";

declare const process: { argv: string[] };
const api = createClient<paths>({ baseUrl: process.argv[2], headers: { Authorization: "Bearer ada" } });

const order = await api.POST("/tasks/order", {
  params: { query: { wait: 60 } },
  body: { items: [{ name: "pen", parts: [{ name: "nib", size: "large" }] }] },
});
const size: "small" | "large" | undefined = order.data?.result?.items[0].parts?.[0].size;
// @ts-expect-error: there is no such size
const refused = await api.POST("/tasks/order", { body: { items: [{ name: "pen", size: "huge" }] } });

const started = await api.POST("/tasks/publish", {
  params: { header: { "Idempotency-Key": "from/node" } },
  body: { text: "All about owls" },
});
const path = { id: started.data!.id };
const events = await api.GET("/runs/{id}/events", { params: { path }, parseAs: "stream" });
const reader = events.data!.pipeThrough(new TextDecoderStream()).getReader();
let text = "";
let unread = "";
for (let read = await reader.read(); !read.done; read = await reader.read()) {
  const lines = (unread + read.value).split("\n");
  unread = lines.pop()!;
  for (const line of lines.filter((each) => each.startsWith("data:"))) {
    const event = JSON.parse(line.slice(5));
    if (event.kind === "chunk") text += event.data;
    if (event.kind === "approval" && event.name === "requested") {
      await api.POST("/approvals/{id}/grant", { params: { path: { id: event.data.id } }, body: {} });
    }
  }
}
const run = await api.GET("/runs/{id}", { params: { path } });
console.log(JSON.stringify({ size, refused: refused.error?.code, text, result: run.data?.result }));

// What a page with useChat does: that hook is a thin layer over AbstractChat.
import { AbstractChat, DefaultChatTransport, validateUIMessages } from "ai";

const url = process.argv[2];
const post = path => fetch(url + path, { method: "POST" });

function open(messages = []) {
  const waiting = new Set();
  const changed = () => waiting.forEach(check => check());
  const state = {
    messages, status: "ready", queuedMessages: [], snapshot: structuredClone,
    pushMessage(message) { this.messages = [...this.messages, structuredClone(message)]; changed(); },
    popMessage() { this.messages = this.messages.slice(0, -1); },
    replaceMessage(at, message) { this.messages = this.messages.with(at, structuredClone(message)); changed(); },
  };
  const transport = new DefaultChatTransport({ api: `${url}/api/chat` });
  const onError = error => { throw error; };
  const chat = new (class extends AbstractChat {})({ id: "c", state, transport, onError });
  const shows = wanted => new Promise(resolve => {
    const check = () => {
      const part = chat.lastMessage?.parts.find(wanted);
      if (part) resolve(part);
    };
    waiting.add(check);
    check();
  });
  return { chat, shows };
}

const first = open();
first.chat.sendMessage({ text: "Hello" });
await first.shows(part => part.text === "Cut ");
await first.shows(part => part.text === "Looking.");
await post("/crash");
await first.shows(part => part.text === "One clean ");
const live = structuredClone(first.chat.messages);
await first.chat.stop();

const reloaded = open(structuredClone(live));
const resumed = reloaded.chat.resumeStream();
await post("/go");
const { approval } = await reloaded.shows(part => part.state === "approval-requested");
await post(`/approvals/${approval.id}`);
await resumed;
await reloaded.chat.resumeStream(); // there is nothing to resume now
await validateUIMessages({ messages: reloaded.chat.messages });
console.log(JSON.stringify({ live, last: reloaded.chat.messages, status: reloaded.chat.status }));

import { follow } from "./feed.js";

// A card's buttons wait this long, so that a click meant for the card before it allows nothing.
const ARMING_MS = 800;
// Characters that show as nothing, or that reorder the text around them.
const UNSEEN = /[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\x7f-\x9f]/gu;

const $ = (selector, within = document) => within.querySelector(selector);
const copy = template => $(template).content.firstElementChild.cloneNode(true);
const make = (tag, className, textContent) =>
  Object.assign(document.createElement(tag), { className, textContent, dir: "auto" });
const spelled = text => text.replace(UNSEEN, c => `\\u{${c.codePointAt(0).toString(16)}}`);

/** Cards by the id of a sub-agent's run, and by that of a request for approval. */
const helpers = new Map(), approvals = new Map();
let active = null, trouble = "", refusal = "";

const reload = follow(news => {
  const main = $("main"), wasAtEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 8;
  if (news.view) showView(news.view);
  if (news.event) showEvent(news.event);
  trouble = news.trouble ?? trouble;
  $("#notice").textContent = refusal || trouble;
  if (wasAtEnd) main.scrollTop = main.scrollHeight; // a reader who has scrolled up stays there
});

function showView(view) {
  $("#history").replaceChildren(...view.history.map(({ role, text }) => make("p", role, text)));
  $("#waiting").replaceChildren(...view.waiting.map(text => make("p", "waiting", text)));
  $("#answer").textContent = view.answer;
  if (view.active !== active) [...helpers.keys()].forEach(id => remove(helpers, id));
  for (const id of approvals.keys()) {
    if (!view.approvals.some(request => request.id === id)) remove(approvals, id);
  }
  view.approvals.forEach(showRequest);
  active = view.active;
  $("#stop").disabled = !active;
}

function showEvent({ kind, name, data, run_id, parent }) {
  if (kind === "approval") return name === "requested" ? showRequest(data) : remove(approvals, data.id);
  if (kind === "parked") $("#history").append(make("p", "note", "This turn is parked, and needs an operator."));
  if (parent && kind === "start") { // after each view, a sub-agent's events come again from here
    remove(helpers, run_id);
    helpers.set(run_id, $("#helpers").appendChild(copy("#helper")));
    $("strong", helpers.get(run_id)).textContent = `Sub-agent: ${name}`;
  }
  const card = helpers.get(run_id), text = parent ? card && $("p", card) : $("#answer");
  if (kind === "chunk") text?.append(data);
  if (kind === "reset" || (kind === "plan" && card)) text?.replaceChildren();
  if (kind === "plan" && card) $("ol", card).replaceChildren(...data.map(item => make("li", item.state, item.text)));
  if (kind === "end") remove(helpers, run_id);
}

function showRequest({ id, tool, args, masked }) {
  if (approvals.has(id)) return;
  const card = $("#approvals").appendChild(copy("#approval")), choices = $("fieldset", card);
  approvals.set(id, card);
  $("strong", card).textContent = `Allow ${spelled(tool)}?`;
  $("pre", card).textContent = spelled(JSON.stringify(args, null, 2));
  if (masked) $("p", card).textContent = "Part of this is masked, so you cannot see all you would allow.";
  setTimeout(() => choices.disabled = false, ARMING_MS);
  choices.onclick = async ({ target: { value }, detail: clicks }) => {
    if (!value || clicks > 1) return;
    choices.disabled = true;
    const grant = value === "session" ? { scope: value, expires_in: 3600 } : { scope: value };
    const [verb, body] = value === "deny" ? ["deny", {}] : ["grant", grant];
    choices.disabled = await call("POST", `/api/approvals/${id}/${verb}`, body);
  };
}

function remove(cards, id) {
  cards.get(id)?.remove();
  cards.delete(id);
}

async function call(method, path, body, more = {}) {
  const headers = { "Content-Type": "application/json", ...more };
  const reply = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => {});
  refusal = reply?.ok ? "" : "The server did not take that.";
  $("#notice").textContent = refusal || trouble;
  reload();
  return !refusal;
}

// A message whose reply was lost keeps its key, so sending it again cannot say it twice.
let unsure = null;
$("form").onsubmit = async event => {
  event.preventDefault();
  const text = $("input").value;
  const key = unsure?.text === text ? unsure.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  $("input").value = "";
  $("main").scrollTop = $("main").scrollHeight;
  const sent = await call("POST", "/api/actors/Chat/main/say", { text }, { "Idempotency-Key": key });
  unsure = sent ? null : { text, key };
  if (!sent) $("input").value ||= text;
};
// Only the turn under way is cancelled. Messages that wait then get their own.
$("#stop").onclick = () => call("POST", `/api/runs/${encodeURIComponent(active)}/cancel`);
$("#delete").onclick = () => confirm("Delete this chat for good?") && call("DELETE", "/chat");

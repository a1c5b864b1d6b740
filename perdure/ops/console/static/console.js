// Signs in, keeps a page live by fetching it again, and sends its forms.
"use strict";

const PASS = "Perdure-Pass";
// A button that has moved takes no click for this long, since the click was aimed at something else.
const SETTLE_MS = 700;
// A page whose update takes this much longer than its last is no longer called live.
const LATE_MS = 5000;
const GIVE_UP_MS = 60000;

const root = document.documentElement;
const $ = (selector) => document.querySelector(selector);
const actionButtons = () => [...document.querySelectorAll("form[method=post] button")];
if (localStorage.theme) root.dataset.theme = localStorage.theme;
// Until the page that was asked for has come, the sign-in form is not shown.
root.classList.toggle("opening", "pass" in localStorage);

// The pass is kept here and not in a cookie, which would also go to the host's other ports.
async function ask(url, options = {}) {
  const sent = localStorage.pass ?? "";
  const signal = AbortSignal.timeout(GIVE_UP_MS);
  const response = await fetch(url, { ...options, signal, headers: { [PASS]: sent } });
  // Another tab may have signed in or out meanwhile.
  if (sent === (localStorage.pass ?? "") && response.headers.has(PASS)) {
    localStorage.pass = response.headers.get(PASS);
  }
  return { status: response.status, ok: response.ok, text: await response.text() };
}

// Updating.

// The requests whose masks this page has lifted. They are not in its address, so a link hides them.
const revealed = new Set();
let latest = 0;
// How long the last update took. A page that is costly to make is asked for less often.
let took = 0;

async function refresh() {
  const mine = ++latest;
  const url = new URL(location.href);
  for (const id of revealed) url.searchParams.append("reveal", id);
  const began = performance.now();
  const warn = () => mine === latest && setTrouble("The console is slow to answer.");
  const late = setTimeout(warn, LATE_MS + took);
  const answer = await ask(url).catch(() => null);
  clearTimeout(late);
  took = answer?.ok ? Math.min(performance.now() - began, LATE_MS) : 0;
  if (mine !== latest) return;
  const fresh = answer && new DOMParser().parseFromString(answer.text, "text/html");
  const isPage = fresh?.querySelector(".shell");
  // An outage leaves the page as it is, with whatever has been typed into it.
  if (isPage && (answer.status < 500 || $(".gate, #problem"))) update(fresh);
  root.classList.remove("opening");
  if (!isPage) setTrouble("The console does not answer.");
  else setTrouble(answer.status >= 500 ? `${fresh.querySelector("h1").textContent}.` : "");
}

function update(fresh) {
  const places = new Map(actionButtons().map((button) => [button, button.getBoundingClientRect()]));
  const isFirst = Boolean($(".gate"));
  const focused = [];
  for (let at = document.activeElement; at && at !== document.body; at = at.parentElement) focused.push(at);
  document.title = fresh.title;
  if (isFirst !== Boolean(fresh.querySelector(".gate"))) $("main").replaceChildren();
  morph($(".shell"), fresh.querySelector(".shell"));
  if (document.activeElement === document.body) focusOn(focused.find((at) => at.isConnected));
  for (const button of isFirst ? [] : actionButtons()) {
    const [was, now] = [places.get(button), button.getBoundingClientRect()];
    if (!was || Math.hypot(now.x - was.x, now.y - was.y) > 4) settle(button);
  }
}

function focusOn(element) {
  if (element?.tabIndex < 0) element.tabIndex = -1;
  element?.focus({ preventScroll: true });
}

function settle(button) {
  clearTimeout(button.settling);
  button.settling = setTimeout(() => {
    button.settling = null;
    arm(button);
  }, SETTLE_MS);
  arm(button);
}

// Unlike `disabled`, this leaves the button its focus.
function arm(button) {
  button.ariaDisabled = button.settling || button.closest("[aria-busy]") ? "true" : null;
}

function setTrouble(reason) {
  const follows = Number($("main").dataset.every) > 0;
  $("#pulse").textContent = reason ? "Not updating" : $(".gate") ? "Signed out" : follows ? "Live" : "";
  $("#pulse").classList.toggle("off", Boolean(reason || $(".gate")));
  $("#trouble").hidden = !reason || Boolean($("#problem"));
  $("#trouble").textContent = reason && `${reason} This page may be out of date, so its actions are off.`;
  for (const button of actionButtons()) button.disabled = Boolean(reason);
}

async function follow() {
  for (;;) {
    const every = Number($("main").dataset.every);
    await new Promise((wake) => setTimeout(wake, Math.max(every || 2000, 4 * took)));
    const isSignedOut = $(".gate") && !("pass" in localStorage);
    if (!document.hidden && !isSignedOut && (every || $(".gate, #pulse.off"))) await refresh();
  }
}

async function start() {
  const url = new URL(location.href);
  const isRefused = Boolean($("#foreign, #wrong"));
  if (url.searchParams.has("token")) {
    const token = url.searchParams.get("token");
    url.searchParams.delete("token");
    history.replaceState(null, "", url);
    if (!isRefused) await ask(`/pass?${new URLSearchParams({ token })}`);
  }
  if (isRefused) return root.classList.remove("opening");
  if ($(".gate") && "pass" in localStorage) {
    await refresh();
    scrollTo(0, history.state?.scrollY ?? 0);
  } else {
    root.classList.remove("opening");
    setTrouble("");
  }
  follow();
}

document.addEventListener("DOMContentLoaded", start);

// The browser would restore the position before the page has come.
addEventListener("scrollend", () => history.replaceState({ scrollY }, ""));

// A tab is not updated while it is hidden.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || $(".gate")) return;
  for (const button of actionButtons()) settle(button);
  $("#pulse").textContent = "Updating";
  refresh();
});

// Acting.

let fading;

function toast(message, ok) {
  Object.assign($("#toast"), { textContent: message, className: ok ? "ok" : "bad", hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => ($("#toast").hidden = true), ok ? 3000 : 12000);
}

// What is pasted often brings spaces, seen or not. A value that the page itself offered is exact.
function trimFields(form) {
  for (const field of form.querySelectorAll("input:not([type]), input[type=password]")) {
    const offered = [field.defaultValue, ...[...(field.list?.options ?? [])].map((each) => each.value)];
    if (!offered.includes(field.value)) field.value = field.value.replace(/^[\s\p{Cf}]+|[\s\p{Cf}]+$/gu, "");
  }
}

async function send(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const answer = await ask(form.getAttribute("action"), { method: "POST", body }).catch(() => null);
  if (!answer) {
    toast("The console did not answer. Look at the page again before you retry.", false);
  } else if (answer.status === 201) {
    location.assign(answer.text);
    await new Promise(() => {}); // the form stays busy until the next page has come
  } else {
    toast(answer.text, answer.ok);
  }
  if (answer?.ok) {
    form.closest("[data-gone]")?.setAttribute("data-gone", answer.text);
    closeMenu(form.closest(".menu"));
    form.reset();
  }
  await refresh();
}

function closeMenu(menu) {
  if (!menu) return;
  if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
  menu.open = false;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  trimFields(form);
  if (form.method !== "post") return;
  event.preventDefault();
  const scope = form.closest("[data-gone]") ?? form;
  if (scope.ariaBusy || event.submitter?.ariaDisabled) return;
  const setBusy = (value) => {
    scope.ariaBusy = value;
    actionButtons().forEach(arm);
  };
  setBusy("true");
  await send(form, event.submitter).finally(() => setBusy(null));
});

document.addEventListener("change", (event) => {
  if (event.target.matches("[data-submit]")) event.target.form.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenu($(".menu[open]"));
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  // The second click of a double click is never meant for whatever is there by then.
  if (event.detail > 1 && button?.form?.method === "post") event.preventDefault();
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(event.target)) menu.open = false;
  }
  if (button?.dataset.reveal) {
    revealed.add(button.dataset.reveal);
    refresh();
  } else if (button?.id === "sign-out") {
    localStorage.removeItem("pass");
    location.reload();
  } else if (button?.id === "theme") {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const dark = (root.dataset.theme || system) === "dark";
    localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
  }
});

// What the page shows is always one view from the server, plus the events after that view's cursor.
//
// A browser opens only six connections to an HTTP/1.1 server. So one tab holds the feed, and
// passes what it hears on to the others.

const KINDS = ["start", "chunk", "reset", "plan", "approval", "parked", "event", "end"];
const RETRY_MS = 1000, CHECK_MS = 2000;

const get = path => fetch(path).then(reply => reply.ok ? reply.json() : null).catch(() => null);

/** Calls `hear` with each `{view}`, `{event}` and `{trouble}`. Returns a function that reloads. */
export function follow(hear) {
  const tabs = new BroadcastChannel("chat");
  let leads = false, busy = false, loads = 0, source;

  function tell(news) {
    hear(news);
    tabs.postMessage(news);
  }

  async function load() {
    source?.close();
    const mine = ++loads, view = await get("/chat");
    if (mine !== loads) return;
    if (!view) {
      tell({ trouble: "Reconnecting…" });
      return setTimeout(load, RETRY_MS);
    }
    tell({ view });
    busy = view.active || view.waiting.length;

    // After a dropped connection the browser resumes by itself, with Last-Event-ID.
    source = new EventSource(`/api/actors/Chat/main/events?descendants=true&after=${view.cursor}`);
    for (const kind of KINDS) {
      source.addEventListener(kind, ({ data }) => {
        const event = JSON.parse(data);
        if (!event.parent && ["event", "end"].includes(kind)) load(); // the history has changed
        else tell({ event });
      });
    }
    source.addEventListener("close", load);
    source.onopen = check;
    source.onerror = ({ target }) => {
      tell({ trouble: "Reconnecting…" });
      if (target.readyState === EventSource.CLOSED) setTimeout(load, RETRY_MS);
    };
  }

  async function check() {
    const served = !busy || await get("/chat/served");
    if (served === null || source.readyState !== EventSource.OPEN) return;
    tell({ trouble: served ? "" : "No worker is running. The chat will go on when one starts." });
  }

  function lead() {
    leads = true;
    load();
    setInterval(() => busy && check(), CHECK_MS);
    return new Promise(() => {}); // holds the lock until this tab closes
  }

  const reload = () => leads ? load() : tabs.postMessage("reload");
  if (navigator.locks) {
    tabs.onmessage = ({ data }) => data === "reload" ? leads && load() : hear(data);
    navigator.locks.request("chat", lead);
    reload();
  } else {
    lead(); // only HTTPS and localhost have locks
  }
  return reload;
}

// Asks the engine, tells when its answers are stale, and handles the reader's actions.

const REFRESH_MS = 2000;
const STALE_MS = 7000; // an engine that hangs gives no error for a while
const TIMEOUT_MS = 15000;
const latest = { live: null, at: null, error: null };

async function get(path, query = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const options = { headers, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("it doesn't answer");
  });
  $("#login").hidden = response.status !== 401;
  if (response.ok) return response.json();
  throw Object.assign(new Error(await response.text()), { isAnswer: response.status < 500 });
}

function showAlerts() {
  const { live, at, error } = latest;
  const isStale = Boolean(live && (error || Date.now() - at > STALE_MS));
  const isFirstAsk = !$("#login").hidden && !sessionStorage.getItem("token");
  const cause = error ? `: ${error.message}` : "";
  const alerts = [];
  if (isStale) alerts.push(`Stale: last updated at ${clockTime(at)}. No news from the engine${cause}.`);
  else if (error && !isFirstAsk) alerts.push(`No news from the engine${cause}.`);
  for (const [part, failure] of Object.entries(live?.store?.set_aside ?? {})) {
    if (failure) alerts.push(`Set aside (${part}): ${failure}`);
  }
  if (live && !live.enabled) alerts.push(`Checkpoints are off: ${live.off_reason ?? "the engine is starting"}`);
  for (const place of ["#alerts", "#dialog-alerts"]) show(place, ...alerts.map((text) => el("p", {}, text)));
  document.body.classList.toggle("stale", isStale);
  document.title = isStale ? "kvresume (stale)" : "kvresume";
}

async function refresh() {
  try {
    Object.assign(latest, { live: await get("live"), at: Date.now(), error: null });
  } catch (error) {
    latest.error = error;
  }
  showAlerts();
  if (latest.error) return;
  showOverview(latest.live);
  await showDetails(latest.live);
}

function onSubmit(selector, handle) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handle(event.target.elements[0].value.trim());
  };
}

onSubmit("#find", async (text) => {
  const view = await bestView(text, latest.live).catch(() => ({ search: text }));
  location.hash = new URLSearchParams(view);
});
onSubmit("#login", (token) => {
  sessionStorage.setItem("token", token);
  refresh();
});
onhashchange = () => showDetails(latest.live);

// The address changes at once, or an answer that is on its way would open the dialog again.
const leaveDetails = () => history.pushState(null, "", location.pathname);
$("dialog").oncancel = $("dialog form").onsubmit = () => void leaveDetails();

// A click anywhere in a row follows its first link.
document.onclick = ({ target }) => {
  if (!target.closest("a") && getSelection().isCollapsed) target.closest("tbody tr")?.querySelector("a")?.click();
};
document.onvisibilitychange = () => document.hidden || refresh();
setInterval(() => document.hidden || showAlerts(), 1000);
(async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
})();

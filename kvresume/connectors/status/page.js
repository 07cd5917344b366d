"use strict";
// Clients choose ids, so text only ever enters the page as text nodes.

const SOURCES = ["gpu", "host", "store", "recomputed", "new"];
const CACHED = ["gpu", "host", "store"];
const COLUMNS = 60;
const MAX_WAITERS = 50;
const $ = (selector) => document.querySelector(selector);
const count = (number) => Math.round(number).toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const percent = (part, whole) => (whole ? `${(Math.floor((1000 * part) / whole) / 10).toFixed(1)}%` : "–");

function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  return seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;
}

function patch(source, side, share) {
  const element = el("i");
  element.style.background = `var(--${source})`;
  if (side) element.style[side] = `${100 * share}%`;
  return element;
}

function bar(parts, whole) {
  const title = parts.map(([source, value]) => `${source} ${count(value)}`).join(", ");
  const patches = parts.map(([source, value]) => patch(source, "width", value / whole));
  return el("div", { className: "bar", title }, ...patches);
}

const ends = (left, right) => el("div", { className: "ends" }, left, right);
const name = (text) => el("span", { className: "id", title: text }, text);
const link = (id, text = id) =>
  el("button", { className: "id", title: text, onclick: () => explain(id) }, text);

// A header that starts with > is that of a column of figures.
function table(headers, rows, whenEmpty = "") {
  if (!rows.length) return el("div", { className: "empty" }, whenEmpty);
  const kinds = headers.map((header) => ({ className: header.startsWith(">") ? "figure" : "" }));
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell, at) => el(tag, kinds[at], cell)));
  const head = row("th", headers.map((header) => header.replace(">", "")));
  return el("table", {}, head, ...rows.map((cells) => row("td", cells)));
}

function chart(trend, sources, isShare) {
  const length = trend.tokens.new.length;
  const step = Math.max(Math.ceil(length / COLUMNS), 1);
  const columns = Array.from({ length: COLUMNS }, (_, index) => {
    const end = length - (COLUMNS - 1 - index) * step;
    const slice = (source) => trend.tokens[source].slice(Math.max(end - step, 0), Math.max(end, 0));
    return sources.map((source) => sum(slice(source)) / (step * trend.sample_seconds));
  });
  const top = Math.max(...columns.map(sum), 1);
  const stacks = columns.map((values) => {
    const whole = isShare ? sum(values) || 1 : top;
    const text = (value) => (isShare ? percent(value, whole) : count(value));
    const title = sources.map((source, at) => `${source} ${text(values[at])}`).join(", ");
    return el("div", { title }, ...sources.map((source, at) => patch(source, "height", values[at] / whole)));
  });
  return [
    el("small", {}, isShare ? "100% of the tokens seen before" : count(top)),
    el("div", { className: "chart" }, ...stacks),
    ends(el("small", {}, `${duration(COLUMNS * step * trend.sample_seconds)} ago`), el("small", {}, "now")),
    el("div", { className: "legend" }, ...sources.map((source) => el("small", {}, patch(source), source))),
  ];
}

function sourcesOf(turn) {
  const recomputed = sum(turn.recomputed.map((span) => span.end - span.start));
  return SOURCES.map((source) => [source, { ...turn.tokens, recomputed }[source] ?? 0]);
}

function tiers(live) {
  const tier = (label, source, used, whole, unit) => [
    ends(label, el("small", {}, `${unit(used)} of ${unit(whole)}`)),
    bar([[source, used]], whole),
  ];
  const { gpu, host_memory: host, store } = live;
  return [
    ...tier("GPU blocks in use", "gpu", gpu.used_blocks, gpu.capacity_blocks, count),
    ...tier(`Host memory (${host.mode})`, "host", host.used_bytes, host.capacity_bytes, size),
    ...tier(`Store (${store.kind})`, "store", store.used_bytes, store.capacity_bytes, size),
  ];
}

// Only what has changed is replaced, so that a selection or a click survives a refresh.
function show(selector, ...children) {
  const fresh = el("div", {}, ...children);
  if (fresh.innerHTML !== $(selector).innerHTML) $(selector).replaceChildren(...fresh.childNodes);
}

function render(live) {
  const failing = Object.entries(live.store?.set_aside ?? {}).filter(([, cause]) => cause);
  const alerts = failing.map(([part, cause]) => `Set aside (${part}): ${cause}`);
  if (!live.enabled) alerts.push(`Checkpoints are off: ${live.off_reason ?? "the engine is starting"}`);
  show("#alerts", ...alerts.map((text) => el("p", {}, text)));
  $("main").hidden = !live.enabled;
  if (!live.enabled) return;

  const cached = sum(CACHED.map((source) => live.tokens[source]));
  const recomputed = sum(Object.values(live.recomputed));
  const figures = [
    ["Reuse since the start", percent(cached, cached + recomputed)],
    ["Restored tokens", count(live.tokens.host + live.tokens.store)],
    ["Recomputed tokens", count(recomputed)],
    ["New tokens", count(live.tokens.new)],
    ["Written per reused token", cached ? size(live.saved_bytes / cached) : "–"],
    ["Waiting requests", count(live.waiting.length)],
  ];
  show("#summary", `${live.model}, ${count(live.conversations)} conversations`);
  show("#figures", ...figures.map(([label, value]) => el("div", {}, el("small", {}, label), el("b", {}, value))));
  show("#reuse", ...chart(live.trend, [...CACHED, "recomputed"], true));
  show("#throughput", ...chart(live.trend, [...SOURCES, "generated"], false));
  show("#tiers", ...tiers(live));

  const reasons = Object.entries(live.recomputed).filter(([, tokens]) => tokens).sort((a, b) => b[1] - a[1]);
  show("#reasons", table(
    ["Reason", ">Tokens", "Share", "What helps"],
    reasons.map(([reason, tokens]) =>
      [reason, count(tokens), bar([["recomputed", tokens]], recomputed), live.advice[reason]]),
    "Nothing has been recomputed.",
  ));
  show("#misses", table(
    ["Request", ">Tokens", "Reason"],
    live.latest_misses.flatMap((turn) => turn.recomputed.map((span) =>
      [link(turn.request_id), count(span.end - span.start), el("span", {}, `${span.reason} `, el("small", {}, span.detail))])),
    "None among the recent requests.",
  ));
  show("#conversations", table(
    ["Conversation", ">Turn", "State", ">Prompt", "Its sources"],
    live.latest_turns.map((turn) => [
      link(turn.request_id, turn.conversation), count(turn.turn), turn.state,
      count(turn.prompt_tokens), bar(sourcesOf(turn), turn.prompt_tokens),
    ]),
    "No request has come yet.",
  ));
  const waiters = live.waiting.toSorted((a, b) => b.seconds - a.seconds);
  const more = waiters.length > MAX_WAITERS ? `and ${count(waiters.length - MAX_WAITERS)} more` : "";
  show("#waiting", table(
    ["Request", "For", ">Time", ">To restore", "Detail"],
    waiters.slice(0, MAX_WAITERS).map((one) =>
      [link(one.request_id), one.for, duration(one.seconds), count(one.restore_tokens), one.detail]),
    "No request is waiting.",
  ), more);
}

async function get(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(10000) });
  $("#login").hidden = response.status !== 401;
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function explain(id) {
  const describe = (turn) => [
    el("h2", {}, turn.request_id),
    name(turn.conversation),
    `Turn ${turn.turn}, ${count(turn.prompt_tokens)} prompt tokens, ${turn.state}`,
    table(["Source", ">Tokens"], sourcesOf(turn).filter(([, n]) => n).map(([source, n]) => [source, count(n)])),
    table([">Recomputed", "Reason", "What helps"], turn.recomputed.map((span) =>
      [`${count(span.start)} to ${count(span.end)}`, `${span.reason} ${span.detail}`, span.advice])),
    table([">Seconds", "Event", "Detail"], turn.timeline.map((one) => [one.seconds.toFixed(3), one.event, one.detail])),
  ];
  try {
    show("#explanation", ...(await get(`explain?${new URLSearchParams({ id })}`)).flatMap(describe));
  } catch (error) {
    show("#explanation", error.message);
  }
  $("dialog").showModal();
}

async function refresh() {
  try {
    render(await get("live"));
  } catch (error) {
    const isFirstAsk = !$("#login").hidden && !sessionStorage.getItem("token");
    show("#alerts", isFirstAsk ? "" : el("p", {}, `No news from the engine: ${error.message}`));
  }
}

function onSubmit(selector, handle) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handle(event.target.elements[0].value.trim());
  };
}

onSubmit("#find", explain);
onSubmit("#login", (token) => {
  sessionStorage.setItem("token", token);
  refresh();
});
(async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, 2000);
})();

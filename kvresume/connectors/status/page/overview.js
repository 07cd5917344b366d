// The page's sections, from the answer of /live.

const CACHED = ["gpu", "host", "store"];
const COLUMNS = 60;
const MAX_WAITERS = 50;

function figures(live) {
  const { tokens, prefill_estimate: prefill } = live;
  const cached = sum(CACHED.map((source) => tokens[source]));
  const recomputed = sum(Object.values(live.recomputed));
  const rate = prefill.tokens_per_second;
  const estimate = (seconds) => (rate ? `≈ ${duration(seconds)}` : "–");
  const longest = live.waiting.reduce((seconds, one) => Math.max(seconds, one.seconds), 0);
  return [
    ["Reuse since the start", percent(cached, cached + recomputed), `${count(cached)} tokens from cache`],
    ["Prefill saved (estimate)", estimate(prefill.saved_seconds), `${count(tokens.host + tokens.store)} tokens restored`],
    ["Prefill lost (estimate)", estimate(prefill.lost_seconds), `${count(recomputed)} recomputed`],
    ["New tokens", count(tokens.new), rate ? `prefill does ${count(rate)} a second` : "prefill isn't timed yet"],
    ["Written per reused token", cached ? size(live.saved_bytes / cached) : "–", `${size(live.saved_bytes)} in all`],
    ["Waiting requests", count(live.waiting.length), live.waiting.length ? `the longest for ${duration(longest)}` : ""],
  ].map(([label, value, note]) => el("div", {}, small(label), el("b", {}, value), small(note)));
}

function waiting(live) {
  const waiters = live.waiting.toSorted((a, b) => b.seconds - a.seconds).slice(0, MAX_WAITERS);
  const conversation = linker("conversation", waiters.map((one) => one.conversation));
  const request = linker("request", waiters.flatMap((one) => [one.request_id, one.behind ?? ""]));
  const rows = waiters.map((one) => [
    one.request_id,
    lines(conversation(one.conversation), small(request(one.request_id))),
    duration(one.seconds),
    count(one.restore_tokens),
    lines(one.awaits, one.behind && small("Behind ", request(one.behind))),
  ]);
  const more = live.waiting.length - waiters.length;
  return [
    table(["*Who", ">Waited", ">To restore", "*Waits for"], rows, "No request is waiting."),
    more && `and ${count(more)} more`,
  ];
}

function help(live) {
  const rate = live.prefill_estimate.tokens_per_second;
  const gain = ({ tokens, kind }) =>
    kind === "recompute"
      ? `would have saved recomputing about ${count(tokens)} tokens${rate ? ` (${duration(tokens / rate)})` : ""}`
      : `would have saved reading about ${count(tokens)} tokens from the store`;
  const steps = live.more_room
    .toSorted((a, b) => (b.kind === "recompute") - (a.kind === "recompute") || b.tokens - a.tokens)
    .map((one) => el("li", {}, el("b", {}, `${one.setting} of ${size(one.bytes)}`), ` ${gain(one)}.`));
  const [reason] = commonest(live.recomputed)[0] ?? [];
  return [
    steps.length
      ? el("ul", {}, ...steps)
      : el("p", { class: "empty" }, "So far, more host_memory or store_size would have saved nothing."),
    reason && el("p", {}, "The largest loss is ", link("reason", reason), `. ${live.advice[reason]}`),
    live.late_shared_tokens && el("p", {}, `${count(live.late_shared_tokens)} new tokens were shared text that came late. ${live.late_text_advice}`),
  ];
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
  const now = Date.now();
  return [
    small(isShare ? "100% of the tokens seen before" : count(top)),
    el("div", { class: "chart" }, ...stacks),
    ends(small(clockTime(now - 1000 * COLUMNS * step * trend.sample_seconds)), small(clockTime(now))),
    legend(sources.map((source) => [source, source])),
  ];
}

function tiers({ gpu, host_memory: host, store }) {
  const tier = (label, source, used, whole, unit) => [
    ends(label, small(`${unit(used)} of ${unit(whole)}`)),
    bar([[source, used]], whole),
  ];
  return [
    ...tier("GPU blocks in use", "gpu", gpu.used_blocks, gpu.capacity_blocks, count),
    ...tier(`Host memory (${host.mode})`, "host", host.used_bytes, host.capacity_bytes, size),
    ...tier(`Store (${store.kind})`, "store", store.used_bytes, store.capacity_bytes, size),
  ];
}

const commonest = (counts) => Object.entries(counts).filter(([, tokens]) => tokens).sort((a, b) => b[1] - a[1]);

function reasons(live) {
  const whole = sum(Object.values(live.recomputed));
  const rows = commonest(live.recomputed).map(([reason, tokens]) =>
    [reason, link("reason", reason), count(tokens), bar([["recomputed", tokens]], whole), live.advice[reason]]);
  return table(["*Reason", ">Tokens", "Share", "*What helps"], rows, "Nothing has been recomputed.");
}

function conversations(live) {
  // The latest comes first, but no row moves away under the mouse.
  const isAimedAt = matchMedia("(hover: hover)").matches && $("#conversations").matches(":hover");
  const shown = isAimedAt ? [...$("#conversations").querySelectorAll("[data-key]")].map((row) => row.dataset.key) : [];
  const place = (turn) => (shown.includes(turn.conversation) ? shown.indexOf(turn.conversation) : shown.length);
  const turns = live.latest_turns.toSorted((a, b) => place(a) - place(b));
  const conversation = linker("conversation", turns.map((turn) => turn.conversation));
  const rows = turns.map((turn) => [
    turn.conversation, conversation(turn.conversation), count(turn.turn), arrival(turn), turn.state,
    count(turn.prompt_tokens), turn.tokens && bar(sourcesOf(turn), turn.prompt_tokens),
  ]);
  return table(["*Conversation", ">Turn", ">Arrived", "State", ">Prompt", "Sources"], rows, "No request has come yet.");
}

function misses({ latest_misses: turns }) {
  const request = linker("request", turns.map((turn) => turn.request_id));
  const conversation = linker("conversation", turns.map((turn) => turn.conversation));
  const rows = turns.flatMap((turn) => turn.recomputed.map((span) => [
    `${span.start} ${turn.request_id}`,
    lines(request(turn.request_id), small(conversation(turn.conversation), `, turn ${turn.turn}`)),
    arrival(turn),
    count(span.end - span.start),
    lines(link("reason", span.reason), span.detail && small(span.detail)),
  ]));
  return table(["*Request", ">Arrived", ">Tokens", "*Reason"], rows, "None among the recent requests.");
}

function showOverview(live) {
  $("main").hidden = !live.enabled;
  if (!live.enabled) return;
  show("#summary", `${live.model}, updated at ${clockTime(Date.now())}`);
  show("#figures", ...figures(live));
  show("#waiting", ...waiting(live));
  show("#help", ...help(live));
  show("#reuse", ...chart(live.trend, [...CACHED, "recomputed"], true));
  show("#throughput", ...chart(live.trend, [...SOURCES, "generated"], false));
  show("#tiers", ...tiers(live));
  show("#reasons", reasons(live));
  show("#conversations", conversations(live));
  show("#misses", misses(live));
}

// The dialog's views. The address names one, as in #conversation=NAME, so that Back and links work.

const PAGE_ROWS = 100;

const VIEWS = {
  async request(id) {
    return (await get("explain", { id })).flatMap(explanation);
  },
  async conversation(name, limit) {
    const found = await get("requests", { conversation: name, limit });
    return [title("Conversation", name), ...listing(found, "turn", { withNames: false })];
  },
  async reason(reason, limit, live) {
    const found = await get("requests", { reason, limit });
    return [title("Recomputed for", reason), el("p", {}, live.advice[reason]), ...listing(found, "request")];
  },
  async search(text, limit) {
    return [title("Ids and names with", text), ...listing(await get("requests", { text, limit }), "request")];
  },
};

// Returns the address of the view that best fits what was typed.
async function bestView(text, live) {
  if ((await get("requests", { conversation: text, limit: 1 })).total) return { conversation: text };
  if (Object.hasOwn(live.advice, text)) return { reason: text };
  const { total, requests } = await get("requests", { text, limit: 1 });
  return total === 1 ? { request: requests[0].request_id } : { search: text };
}

const title = (kind, value) => el("h2", {}, small(kind), " ", el("bdi", {}, value));

function sources(turn) {
  const parts = sourcesOf(turn);
  const labels = parts.map(([source, tokens]) => [source, `${source} ${count(tokens)}`]);
  return turn.tokens && el("div", {}, bar(parts, turn.prompt_tokens), legend(labels));
}

function listing({ total, of_last: numKept, requests: turns }, noun, { withNames = true } = {}) {
  const request = linker("request", turns.map((turn) => turn.request_id));
  const conversation = linker("conversation", turns.map((turn) => turn.conversation));
  const cause = (span) =>
    small(link("reason", span.reason), `: ${counted(span.end - span.start, "token")}`, span.detail && `, ${span.detail}`);
  const rows = turns.map((turn) => [
    turn.request_id,
    lines(request(turn.request_id), withNames && small(conversation(turn.conversation))),
    count(turn.turn), arrival(turn), turn.state, count(turn.prompt_tokens),
    ...[turn.admitted_seconds, turn.first_token_seconds, turn.ended_seconds].map(duration),
    lines(sources(turn), ...turn.recomputed.map(cause)),
  ]);
  const headers = ["*Request", ">Turn", ">Arrived", "State", ">Prompt", ">Queued", ">First token", ">Total", "*Sources"];
  const more = new URLSearchParams(location.hash.slice(1));
  more.set("limit", turns.length + PAGE_ROWS);
  return [
    el("p", { class: "empty" }, `${counted(total, noun)} among this engine's last ${counted(numKept, "request")}.`),
    table(headers, rows),
    total > turns.length && el("a", { href: `#${more}` }, `Show more (${count(total - turns.length)} are older)`),
  ];
}

function explanation(turn) {
  const { request_id: earlierId, text: relation } = turn.compared_with ?? {};
  const request = linker("request", [earlierId, ...turn.recomputed.map((span) => span.compared_with)].filter(Boolean));
  const spans = turn.recomputed.map((span) => [
    span.start, `${count(span.start)} to ${count(span.end)}`,
    lines(
      el("span", {}, link("reason", span.reason), ` ${span.detail}`),
      span.compared_with && small("Computed before by ", request(span.compared_with)),
    ),
    span.advice,
  ]);
  const events = turn.timeline.map((one, at) => [at, one.seconds.toFixed(3), one.event, one.detail]);
  const facts = [`${count(turn.prompt_tokens)} prompt tokens`, `arrived at ${arrival(turn)}`];
  if (turn.first_token_seconds !== null) facts.push(`first token after ${duration(turn.first_token_seconds)}`);
  const conversation = linker("conversation", [turn.conversation])(turn.conversation);
  return [
    title("Request", turn.request_id),
    el("p", {}, el("b", {}, turn.state), `. Turn ${turn.turn} of `, conversation, `, ${facts.join(", ")}.`),
    el("p", {}, earlierId && el("span", {}, "Compared with ", request(earlierId), ". "), relation),
    sources(turn),
    table([">Recomputed", "*Reason", "*What helps"], spans),
    el("div", { class: "timeline" }, table([">Seconds", "Event", "Detail"], events)),
  ];
}

// If the engine doesn't answer, an open view stays as it is, and the page marks it as stale.
async function showDetails(live) {
  const address = location.hash;
  const query = new URLSearchParams(address.slice(1));
  const kind = Object.keys(VIEWS).find((name) => query.has(name));
  if (!kind) return $("dialog").close();
  const view = `${kind} ${query.get(kind)}`;
  const isNew = !$("dialog").open || $("#details > div")?.dataset.key !== view;
  let content;
  try {
    content = await VIEWS[kind](query.get(kind), query.get("limit") ?? PAGE_ROWS, live);
  } catch (error) {
    if (!isNew && !error.isAnswer) return;
    content = [title("Can't show", query.get(kind)), el("p", {}, error.message)];
  }
  if (address !== location.hash) return;
  show("#details", el("div", { "data-key": view }, ...content));
  if (!$("dialog").open) $("dialog").showModal();
  if (isNew) $("dialog").scrollTop = 0;
}

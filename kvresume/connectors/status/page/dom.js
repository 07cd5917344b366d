// Builds elements, and updates the page in place.
// Clients choose ids, so text only ever enters the page as text nodes and attributes' values.

const SOURCES = ["gpu", "host", "store", "recomputed", "new"];
const MAX_ID_CHARACTERS = 256; // what the engine keeps of a request's id
const $ = (selector) => document.querySelector(selector);

function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child));
  return element;
}

const small = (...children) => el("small", {}, ...children);
const lines = (...children) => el("div", {}, ...children.filter((child) => child).map((child) => el("div", {}, child)));
const ends = (left, right) => el("div", { class: "ends" }, left, right);

function patch(source, side, share) {
  const element = el("i", {});
  element.style.background = `var(--${source})`;
  if (side) element.style[side] = `${100 * share}%`;
  return element;
}

function bar(parts, whole) {
  const title = parts.map(([source, value]) => `${source} ${count(value)}`).join(", ");
  return el("div", { class: "bar", title }, ...parts.map(([source, value]) => patch(source, "width", value / whole)));
}

const legend = (parts) =>
  el("div", { class: "legend" }, ...parts.map(([source, text]) => small(patch(source), text)));

function sourcesOf(turn) {
  const tokens = { ...turn.tokens, recomputed: sum(turn.recomputed.map((span) => span.end - span.start)) };
  return SOURCES.filter((source) => tokens[source]).map((source) => [source, tokens[source]]);
}

// `kind` is one of the views in details.js.
function link(kind, value, text = value) {
  const href = `#${new URLSearchParams({ [kind]: [...value].slice(0, MAX_ID_CHARACTERS).join("") })}`;
  return el("a", { href, title: value }, text);
}

// Returns a function that links to any of `ids`, under a short label that no other of them has.
function linker(kind, ids) {
  const labels = abbreviations(ids);
  return (id) => link(kind, id, labels.get(id));
}

// A row is its key and then its cells. A header that starts with > is that of a column of figures,
// and one that starts with * gets a line of its own on a narrow screen.
function table(headers, rows, whenEmpty = "") {
  if (!rows.length) return el("div", { class: "empty" }, whenEmpty);
  const kinds = headers.map((header) => ({ ">": "figure", "*": "wide" })[header[0]] ?? "");
  const labels = headers.map((header) => header.replace(/^[>*]/, ""));
  const head = el("tr", {}, ...labels.map((label, at) => el("th", { class: kinds[at] }, label)));
  const cell = (content, at) => el("td", { class: kinds[at], "data-label": labels[at] }, content);
  const row = ([key, ...cells]) => el("tr", { "data-key": key }, ...cells.map(cell));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, ...rows.map(row)));
}

// Nodes are kept and edited, so that the focus, a selection and a click all survive a refresh.
function show(selector, ...children) {
  const place = $(selector);
  const hadFocus = place.contains(document.activeElement);
  updateChildren(place, el("div", {}, ...children));
  // If the focused row has gone, Tab goes on from its list.
  if (hadFocus && !place.contains(document.activeElement)) place.focus({ preventScroll: true });
}

function updateChildren(parent, fresh) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = new Map(groupBy([...parent.childNodes], keyOf).map((nodes) => [keyOf(nodes[0]), nodes]));
  const wanted = [...fresh.childNodes].map((node) => {
    const old = unused.get(keyOf(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // To move a node takes its focus away, so the others move around that one.
  let next = null;
  for (const node of wanted.reverse()) {
    const isPlaced = node.parentNode === parent && node.nextSibling === next;
    if (!isPlaced && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the content security policy forbids the attribute
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
  return old;
}

"use strict"; // The server joins the scripts into one, with this file first.
// Numbers, times and ids as text.

const HEAD_CHARACTERS = 16;
const TAIL_CHARACTERS = 8;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${(Math.floor((1000 * part) / whole) / 10).toFixed(1)}%` : "–");

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// In the reader's time zone, with the day unless that is today.
function clockTime(milliseconds) {
  const date = new Date(milliseconds);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })}, `;
  return day + date.toLocaleTimeString("en-GB");
}

const arrival = (turn) => clockTime(Date.now() - 1000 * turn.age_seconds);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return [...groups.values()];
}

// Maps each id to its start and its end, and to as much of its middle as tells it from the others.
function abbreviations(ids) {
  const labels = new Map();
  const head = (letters) => letters.slice(0, HEAD_CHARACTERS).join("");
  const tail = (letters) => letters.slice(-TAIL_CHARACTERS).join("");
  function tellApart([first, ...others], middle) {
    if (!others.length) {
      labels.set(first.join(""), [head(first), ...middle, tail(first)].join("…"));
      return;
    }
    let at = 0;
    while (others.every((letters) => letters[at] === first[at])) at += 1;
    const excerpt = (letters) => letters.slice(at - 2, at + 4).join("");
    for (const group of groupBy([first, ...others], excerpt)) tellApart(group, [...middle, excerpt(group[0])]);
  }
  const long = [];
  for (const id of new Set(ids)) {
    const letters = [...id];
    if (letters.length > HEAD_CHARACTERS + TAIL_CHARACTERS + 2) long.push(letters);
    else labels.set(id, id);
  }
  for (const group of groupBy(long, (letters) => head(letters) + tail(letters))) tellApart(group, []);
  return labels;
}

// Figures as text, and the helpers that keep the user's text as text. All the scripts form one module.

const KiB = 1024;
const MiB = 1024 * KiB;
const UNITS = [
  ["TiB", MiB * MiB],
  ["GiB", 1024 * MiB],
  ["MiB", MiB],
  ["KiB", KiB],
  ["B", 1],
];

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
// Math.max(...values) overflows the stack on a long run.
const highest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const unitFor = (bytes) => UNITS.find(([, scale]) => Math.abs(bytes) >= scale) ?? UNITS.at(-1);

// Python rounds a tie to the even digit, and toFixed does not.
const WITH_DIGITS = [0, 1, 2].map(
  (maximumFractionDigits) =>
    new Intl.NumberFormat("en", { maximumFractionDigits, roundingMode: "halfEven", useGrouping: false }),
);

/** The same digits as in the terminal. */
function size(bytes) {
  if (bytes == null) return "not measured";
  const [unit, scale] = unitFor(bytes);
  const amount = bytes / scale;
  const digits = Number(Math.abs(amount) < 10 && scale > 1) + Number(scale > MiB);
  return `${WITH_DIGITS[digits].format(amount)} ${unit}`;
}

const signedSize = (bytes) => (bytes > 0 ? "+" : "") + size(bytes);
const percent = (share) => `${WITH_DIGITS[0].format(100 * share)}%`;
const seconds = (time) => (time < 1 ? `${Math.round(time * 1000)} ms` : `${time.toFixed(1)} s`);

/** Shows control characters, and those that reverse the direction of text, as escapes. */
function printable(text) {
  return String(text).replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

/** Children may nest in arrays. Strings become text nodes, never markup; false and null are left out. */
function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  return present.map((child) => (child instanceof Node ? child : printable(child)));
}

function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...nodes(children));
  return element;
}

const fill = (parent, ...children) => parent.replaceChildren(...nodes(children));
const quiet = (...children) => el("span", { class: "quiet" }, children);
const code = (text) => el("span", { class: "name" }, text);
const note = (...children) => el("p", { class: "quiet" }, children);

const part = (heading, content) => content && content.length !== 0 && [el("h3", {}, heading), content];

/** The only markup in the data: findings' cards, which the template has written and escaped. */
function cards(written) {
  const element = el("div", { class: "cards" });
  element.innerHTML = written.join("");
  return element;
}

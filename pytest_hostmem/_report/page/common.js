// The run's data, and the helpers that keep the user's text as text. All the scripts form one module.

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

/** The same digits as in the terminal. */
function size(bytes) {
  if (bytes == null) return "not measured";
  const [unit, scale] = unitFor(bytes);
  const amount = bytes / scale;
  const digits = (Math.abs(amount) < 10 ? 1 : 0) + (scale > MiB ? 1 : 0);
  return `${Number(amount.toFixed(digits))} ${unit}`;
}

const signedSize = (bytes) => (bytes > 0 ? "+" : "") + size(bytes);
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
const prose = (text) =>
  text.split(/`([\w.()=]+)`/).map((piece, index) => (index % 2 ? el("code", {}, piece) : piece));
const note = (...children) => el("p", { class: "quiet" }, children);

const testHash = (test) =>
  `#${new URLSearchParams({ test: test.nodeid, ...(test.worker && { worker: test.worker }) })}`;
const sweepHash = (name) => `#${new URLSearchParams({ sweep: name })}`;
const breakable = (nodeid) => nodeid.split(/(?=::|\[)/).map((piece) => [piece, el("wbr", {})]);
const testLink = (test) => el("a", { class: "name", href: testHash(test) }, breakable(test.nodeid));
const openTest = (test) => {
  location.hash = testHash(test);
};

/** A finding under its test or sweep. The template writes the same card for the top of the page. */
function findingCard(finding) {
  const [headline, ...evidence] = finding.message.split("\n");
  const spans = (lines) => lines.map((line) => el("span", {}, line));
  return el(
    "article",
    { class: `finding ${finding.failed ? "failed" : "noted"}` },
    el(
      "h3",
      {},
      el("span", { class: "badge" }, finding.failed ? "Failed" : "Note"),
      " ",
      finding.title,
      finding.worker && [" ", quiet(`on ${finding.worker}`)],
    ),
    el("p", {}, prose(headline)),
    el("pre", { class: "evidence", tabindex: 0 }, spans(evidence)),
    finding.remedy &&
      el("p", { class: "remedy" }, el("b", {}, "Remedy"), " ", spans(finding.remedy.split("\n").map(prose))),
  );
}

function unpack(block) {
  const text = atob(block.textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const inflated = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(inflated).json();
}

const [overview, ...detailBlocks] = document.querySelectorAll("script.data");
const run = await unpack(overview);

async function withDetails(test) {
  const block = await unpack(detailBlocks[Math.floor(test.order / run.blockLength)]);
  return { ...test, ...block[test.order % run.blockLength] };
}

const findingsAbout = groupBy(run.findings, (finding) => finding.subject);
// A finding's worker can be a shard, such as "unit", whose tests ran on "unit/gw0" and "unit/gw1".
const sameWorker = (finding, test) =>
  finding.worker == null || `${test.worker}/`.startsWith(`${finding.worker}/`);
run.tests.forEach((test, order) => {
  test.order = order;
  const about = test.outcome === "rerun" ? [] : (findingsAbout.get(test.nodeid) ?? []);
  test.findings = about.filter((finding) => sameWorker(finding, test));
  test.before = test.changes.find((change) => change.figure === "peak")?.before;
});
const lanes = new Map(
  [...groupBy(run.tests, (test) => test.worker ?? "")].sort(([a], [b]) =>
    a.localeCompare(b, "en", { numeric: true }),
  ),
);

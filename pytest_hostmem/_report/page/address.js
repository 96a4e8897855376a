// The address names all that is open, so that it can be shared: #section=tests&sort=-peak&test=a.py::test_b

const LONGEST_ID = 100;
const LASTING_KEYS = ["sweep", "sort", "filter", "only", "page", "zoom"];
const TEST_KEYS = ["test", "worker", "attempt"];

/** A plain #timeline is read as #section=timeline. Left plain, the browser would jump to it again on Back. */
function entriesOf(hash) {
  const text = hash.slice(1);
  return Object.fromEntries(new URLSearchParams(/^\w+$/.test(text) ? { section: text } : text));
}

const address = () => entriesOf(location.hash);

/** An address for `target` that keeps the chosen sweep, zoom and view of the table. A null leaves a key out. */
function hashFor(target) {
  const lasting = Object.entries(address()).filter(([key]) => LASTING_KEYS.includes(key) && !(key in target));
  const entries = [...Object.entries(target), ...lasting].filter(([, value]) => value != null);
  return entries.length ? `#${new URLSearchParams(entries)}` : location.href.split("#")[0];
}

/** A link names its target alone. What else is chosen is added when it is followed, since that may have changed. */
const linkTo = (target) => `#${new URLSearchParams(Object.entries(target).filter(([, value]) => value != null))}`;

function testTarget(test) {
  const attempts = attemptsOf(test).map(({ order }) => order);
  const attempt = test.order === attempts.at(-1) ? null : attempts.indexOf(test.order) + 1;
  return { test: test.nodeid, worker: test.worker, attempt };
}

function addressedTest(target) {
  const named = tests.filter((test) => test.nodeid === target.test);
  const last = named.findLast((test) => test.worker === target.worker) ?? named.at(-1);
  return last && (attemptsOf(last)[target.attempt - 1] ?? last);
}

const addressedSweep = ({ sweep: name }) =>
  sweeps.find((sweep) => sweep.name === name) ??
  tests.find((test) => test.nodeid === name || test.nodeid.startsWith(`${name}::`))?.sweep;

const breakable = (nodeid) => nodeid.split(/(?=::|\[)/).map((piece) => [piece, el("wbr", {})]);
const withoutFolders = (name) => name.replace(/^[^:]*\//, "");

/** A long id loses its folders, and the parameters that its whole sweep shares. */
function briefId({ nodeid, label, sweep }) {
  if (nodeid.length <= LONGEST_ID) return nodeid;
  const isCase = sweep.cases.every((test) => test.nodeid.startsWith(`${sweep.name}[`));
  return withoutFolders(isCase ? `${sweep.name}[${label}]` : nodeid);
}

const testLink = (test) =>
  el("a", { class: "name", href: linkTo(testTarget(test)), title: test.nodeid }, breakable(briefId(test)));

/** Notes a choice that the page already shows. It is no step in the history. */
const remember = (target) => history.replaceState(history.state, "", hashFor(target));

const departures = []; // what had the focus as each step of the history was left

/** A link that has been drawn anew since is found by its target. */
function returnFocus(state) {
  const left = departures[state?.leftFrom];
  if (!left || byId("test").open) return;
  const again = left.isConnected ? left : [...document.links].find((link) => link.href === left.href);
  again?.focus({ preventScroll: true });
}

/** `overPage` marks a step that only opened the dialog, and that closing it takes back. */
function goTo(target) {
  const isTest = "test" in target;
  const hash = hashFor("sweep" in target && !isTest ? { section: "sweeps", ...target } : target);
  if (hash === location.hash || (isTest && byId("test").open)) history.replaceState(history.state, "", hash);
  else {
    history.replaceState({ ...history.state, leftFrom: departures.push(document.activeElement) - 1 }, "");
    history.pushState({ overPage: isTest }, "", hash);
  }
  return followAddress({ scroll: !isTest });
}

function leaveTest() {
  if (byId("test").open || !("test" in address())) return;
  if (history.state?.overPage) history.back();
  else remember({ ...address(), ...Object.fromEntries(TEST_KEYS.map((key) => [key, null])) });
}

async function followAddress({ scroll }) {
  const [hash, target] = [location.hash, address()];
  const test = "test" in target && addressedTest(target);
  const sweep = "sweep" in target && addressedSweep(target);
  const missing = ["test", "sweep"].find((key) => key in target && !{ test, sweep }[key]);
  fill(byId("notice"), missing && [`This run has no ${missing} `, code(target[missing]), "."]);
  if (!test) byId("test").close();
  if (tests.length) {
    testTable.follow(target);
    timeline.follow(target);
    await showSweep(sweep || sweeps[0]);
  }
  const details = test && (await testDetails(test));
  if (location.hash !== hash) return; // the reader has moved on
  // The browser looked for a section before the charts had made room for themselves.
  const section = missing
    ? byId("notice")
    : byId(target.section ?? (sweep ? "sweeps" : ""))?.closest("section");
  if (scroll && section) {
    section.scrollIntoView();
    section.tabIndex = -1;
    (section.querySelector("select") ?? section).focus({ preventScroll: true });
  }
  if (details) showTest(details);
}

function startHistory() {
  byId("test").addEventListener("close", leaveTest);
  addEventListener("click", (event) => {
    const link = event.target.closest?.('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(entriesOf(link.hash));
  });
  // On Back and Forward the browser returns to where the reader was. A typed address has no state yet.
  addEventListener("popstate", ({ state }) => {
    if (!state) history.replaceState({ overPage: !byId("test").open }, "", hashFor(address()));
    followAddress({ scroll: !state }).then(() => returnFocus(state));
  });
  history.replaceState(history.state ?? {}, "", hashFor(address()));
  return followAddress({ scroll: true });
}

// Starts the page, and keeps it in step with the address, the theme and the width.

const root = document.documentElement;

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  fill(byId("theme"), dark ? "Light" : "Dark");
  drawCharts(document);
}

async function followAddress() {
  const target = new URLSearchParams(location.hash.slice(1));
  const candidates = run.tests.filter((test) => test.nodeid === target.get("test"));
  const onWorker = candidates.filter((test) => test.worker === target.get("worker"));
  // A test that was rerun has several records, and the last is the one that counted.
  const test = onWorker.at(-1) ?? candidates.at(-1);
  if (test) return showTest(await withDetails(test));
  byId("test").close();
  const name = target.get("sweep");
  const sweep =
    sweeps.find((each) => each.name === name) ??
    run.tests.find((each) => each.sweep === name || each.nodeid.startsWith(`${name}::`))?.group;
  // The browser looked for a section before the charts had made room for themselves.
  if (!sweep) return byId(location.hash.slice(1))?.closest("section")?.scrollIntoView();
  await showSweep(sweep);
  byId("sweeps").scrollIntoView();
  byId("sweep-choice").focus({ preventScroll: true });
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
byId("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));

if (run.tests.length) {
  startTable();
  await startTimeline();
  await startSweeps();

  const dialog = byId("test");
  dialog.addEventListener("close", () => {
    const stillAddressed = !dialog.open && location.hash.startsWith("#test=");
    if (stillAddressed) history.replaceState(null, "", "#");
  });
  addEventListener("hashchange", followAddress);
  // A link to the address that the page already has raises no hashchange.
  addEventListener("click", (event) => {
    if (event.target.closest?.("a")?.hash === location.hash) followAddress();
  });
  let drawnWidth = root.clientWidth;
  new ResizeObserver(() => {
    if (root.clientWidth === drawnWidth) return;
    drawnWidth = root.clientWidth;
    requestAnimationFrame(() => drawCharts(document));
  }).observe(root);
  await followAddress();
}
root.dataset.ready = "true";

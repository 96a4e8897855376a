// Starts the page, and keeps it in step with the theme and the width.

const root = document.documentElement;

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  fill(byId("theme"), dark ? "Light" : "Dark");
  drawCharts(document);
}

/** A sandboxed page has no storage, and asking for it throws. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const chosenTheme = withStorage((storage) => storage.getItem("hostmem-theme"));
setTheme(chosenTheme ? chosenTheme === "dark" : prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
byId("theme").addEventListener("click", () => {
  setTheme(root.dataset.theme !== "dark");
  withStorage((storage) => storage.setItem("hostmem-theme", root.dataset.theme));
});

let drawnWidth = root.clientWidth;
new ResizeObserver(() => {
  if (root.clientWidth === drawnWidth) return;
  drawnWidth = root.clientWidth;
  requestAnimationFrame(() => drawCharts(document));
}).observe(root);

if (run.changes) startChangeTable();
const testTable = tests.length > 0 && startTestTable();
if (tests.length) startSweeps();
const timeline = tests.length > 0 && startTimeline();
const timelineDrawn = drawing;
if (tests.length) {
  startMachines();
  showHeld();
}
await startHistory();

// For the tests and the benchmark.
await timelineDrawn;
root.dataset.ready = "true";
await drawing;
root.dataset.drawn = "true";

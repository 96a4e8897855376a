// Starts the page, and keeps it in step with the theme and the width.

const root = document.documentElement;

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  fill(byId("theme"), dark ? "Light" : "Dark");
  drawCharts(document);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
byId("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));

let drawnWidth = root.clientWidth;
new ResizeObserver(() => {
  if (root.clientWidth === drawnWidth) return;
  drawnWidth = root.clientWidth;
  requestAnimationFrame(() => drawCharts(document));
}).observe(root);

if (run.changes) startChangeTable();
const testTable = tests.length > 0 && startTestTable();
if (tests.length) {
  startSweeps();
  startTimeline();
}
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

// What all the charts share: colours, legends, labels, and drawing again for a new theme or width.

const CATEGORY_COLOURS = new Map([
  ["input", "blue"],
  ["copy", "orange"],
  ["readback", "sky"],
  ["comparison", "vermilion"],
  ["compute", "green"],
  ["allocator", "slate"],
  ["unattributed", "grey"],
]);
// A region with a name of the user's own is a category too.
const REGION_COLOURS = ["purple", "yellow", "brown"];
const CAUSE_COLOURS = new Map([
  ["live", "vermilion"],
  ["native", "blue"],
  ["unknown", "purple"],
  ["cycle", "orange"],
  ["pytest", "sky"],
  ["allocator", "slate"],
]);
const CHART_OPTIONS = { displayModeBar: false, doubleClick: false, showTips: false };

/** The built-in categories and the regions of one sweep, in the order in which they are stacked. */
function categoryColours(regions) {
  const builtIn = [...CATEGORY_COLOURS];
  const own = regions.map((name, index) => [name, REGION_COLOURS[index % REGION_COLOURS.length]]);
  return new Map([...builtIn.slice(0, -2), ...own, ...builtIn.slice(-2)]);
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads its labels as a subset of HTML. A long one loses its middle: ids differ at either end. */
function label(text, longest = 70) {
  const characters = [...printable(text)];
  const half = Math.floor((longest - 1) / 2);
  const shown =
    characters.length > longest
      ? [...characters.slice(0, half), "…", ...characters.slice(-half)]
      : characters;
  return shown.join("").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** About `count` round values up to `most`, in binary units. */
function sizeAxis(most, count = 5) {
  const [unit, scale] = unitFor(Math.max(most, KiB));
  const rough = Math.max(most, KiB) / scale / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const amounts = Array.from({ length: 4 * count + 1 }, (_, index) =>
    Number(((index - 2 * count) * step).toPrecision(6)),
  );
  return axis({
    tickvals: amounts.map((amount) => amount * scale),
    ticktext: amounts.map((amount) => (amount ? `${amount} ${unit}` : "0")),
    tickangle: 0,
    rangemode: "tozero",
  });
}

const axis = (options) => ({
  gridcolor: colour("rule"),
  zerolinecolor: colour("quiet"),
  fixedrange: true,
  automargin: true,
  ticks: "outside",
  ticklen: 5,
  tickcolor: "transparent",
  ...options,
});

function swatch({ colour, dash, glyph, hatched }) {
  const style = `--colour: var(--${colour}); --dash: ${{ solid: "solid", dot: "dotted" }[dash] ?? "dashed"}`;
  const shape = glyph ? "glyph" : dash ? "swatch line" : hatched ? "swatch hatched" : "swatch";
  return el("span", { class: shape, style }, glyph);
}

/** Legends are HTML, which wraps at phone width without covering the chart. */
const legendEntry = (entry) => el("span", {}, swatch(entry), entry.name);

function openClickedTest({ points }) {
  const test = points.map((point) => tests[point.customdata]).find(Boolean);
  if (test) goTo(testTarget(test));
}

// Charts are drawn one at a time, and between two the page answers the reader.
let drawing = plotlyLoaded;
function inTurn(draw) {
  const nextTask = () => new Promise((resolve) => setTimeout(resolve));
  drawing = drawing.then(nextTask).then(draw).catch(reportError);
  return drawing;
}

const plainLayout = () => ({
  margin: { l: 8, r: 24, t: 8, b: 32 },
  paper_bgcolor: colour("panel"),
  plot_bgcolor: colour("panel"),
  font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
  hoverlabel: {
    bgcolor: colour("inset"),
    bordercolor: colour("rule"),
    font: { color: colour("text") },
    align: "left",
  },
  showlegend: false,
});

/**
 * A chart and its legend. `describe(width)` gives { traces, layout, legend }, and is called whenever the
 * chart is drawn. It may add `on`, with handlers for Plotly's events. A click opens the test whose `order`
 * is the point's `customdata`.
 */
function chart(title, describe) {
  const legend = el("div", { class: "legend" });
  const plot = el("div", { class: "plot", role: "img", "aria-label": title });
  // Plotly would take a swipe for a drag. Left to the browser it scrolls, and a tap arrives as a click.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  let latest;
  plot.draw = () => {
    const width = plot.clientWidth;
    const figure = (latest = describe(width));
    fill(legend, figure.legend.map(legendEntry));
    plot.style.height = `${figure.layout.height}px`; // at once, so that nothing moves when it is drawn
    return inTurn(async () => {
      if (figure !== latest || !plot.isConnected) return;
      const handlers = plot.on ? {} : { plotly_click: openClickedTest, ...figure.on };
      await Plotly.react(plot, figure.traces, { width, ...plainLayout(), ...figure.layout }, CHART_OPTIONS);
      for (const entry of Object.entries(handlers)) plot.on(...entry);
    });
  };
  return [legend, plot];
}

const plotsIn = (parent) => [...parent.querySelectorAll(".plot")];

function drawCharts(parent) {
  for (const plot of plotsIn(parent)) if (plot.clientWidth) plot.draw();
}

/** Replaces what `parent` shows, and draws the charts in it once they have a width. */
function showWithCharts(parent, ...children) {
  for (const plot of plotsIn(parent)) if (plot.on) inTurn(() => Plotly.purge(plot));
  fill(parent, children);
  drawCharts(parent);
}

const lineStyle = (series) => ({
  color: colour(series.colour),
  dash: series.dash,
  width: 1.6,
  simplify: false,
});

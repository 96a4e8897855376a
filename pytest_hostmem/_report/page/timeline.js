// The whole run: a lane for each worker. The samples are thinned again for every zoom.

const LANE_TITLE_HEIGHT = 34;
const TIMELINE_MARGIN = { l: 72, r: 12, t: 0, b: 44, autoexpand: false };
const SPIKES_A_MEMORY = 3;

function plottedLane({ worker, number, outline, tests }) {
  const ordered = [...tests].sort((a, b) => a.start - b.start);
  const stretches = [];
  for (const { sweep, start, duration } of ordered) {
    if (stretches.at(-1)?.sweep !== sweep) stretches.push({ sweep, start });
    stretches.at(-1).end = start + duration;
  }
  return { worker, number, curves: outline.map(curveOf), stretches, end: stretches.at(-1).end };
}

/** The indexes of the first, lowest, highest and last point of each narrow column: they draw the same line. */
function visiblePoints({ times, values }, [from, to], columns) {
  const columnOf = (index) => Math.floor(((times[index] - from) / (to - from)) * columns);
  const kept = [];
  const firstInside = times.findIndex((time) => time >= from);
  let index = Math.max(0, (firstInside < 0 ? times.length : firstInside) - 1);
  while (index < times.length) {
    const first = index;
    let [low, high] = [index, index];
    for (; index < times.length && columnOf(index) === columnOf(first); index++) {
      if (values[index] < values[low]) low = index;
      if (values[index] > values[high]) high = index;
    }
    kept.push(...new Set([first, low, high, index - 1].sort((a, b) => a - b)));
    if (times[first] > to) break;
  }
  return kept;
}

/** Shaded bands for the sweeps in view, named where a name fits. Those with a finding are always marked. */
function sweepMarks(lane, [from, to], pixels, [bottom, top]) {
  const outlines = ["", "", ""]; // by urgency; Plotly draws one long path much faster than many shapes
  const annotations = [];
  lane.stretches.forEach(({ sweep, start, end }, position) => {
    const [x0, x1] = [Math.max(start, from), Math.min(end, to)];
    const width = ((x1 - x0) / (to - from)) * pixels;
    if (width <= (sweep.urgency ? 0 : 8)) return;
    if (sweep.urgency || position % 2 === 0)
      outlines[sweep.urgency] += `M${x0},${bottom}H${x1}V${top}H${x0}Z`;
    if (width < 64) return;
    annotations.push({
      text: label((sweep.urgency ? "! " : "") + sweep.name.split("::").at(-1), Math.floor(width / 7)),
      font: { size: 11, color: colour(["quiet", "note", "bad"][sweep.urgency]) },
      x: (x0 + x1) / 2,
      y: top,
      yref: "paper",
      xanchor: "center",
      yanchor: "bottom",
      showarrow: false,
      borderpad: 0,
    });
  });
  const shapes = outlines.map((path, urgency) => ({
    type: "path",
    path,
    layer: "below",
    yref: "paper",
    fillcolor: colour(["inset", "note-tint", "bad-tint"][urgency]),
    opacity: 0.7,
    line: { width: 1, color: colour("rule") },
  }));
  return { shapes: shapes.filter((shape) => shape.path), annotations };
}

/** A wide fixture is set up during a test, but its memory is not that test's. */
function runningAt(test, time) {
  const setup = test.setups?.find(({ from, to }) => test.start + from < time && time < test.start + to);
  return setup ? `the fixture ${setup.name}` : test.nodeid;
}

function laneTraces(lane, shown, range, pixels, yaxis) {
  return shown.map((memory) => {
    const curve = lane.curves[memory.column];
    const points = visiblePoints(curve, range, pixels / 2);
    const heading = (index) =>
      memory === HOST
        ? `<b>${label(runningAt(tests[curve.orders[index]], curve.times[index]), pixels / 9)}</b><br>`
        : "";
    return {
      type: "scatter",
      mode: "lines",
      yaxis,
      name: memory.name,
      line: lineStyle(memory),
      hoverinfo: "text",
      x: points.map((index) => curve.times[index]),
      y: points.map((index) => curve.values[index]),
      customdata: points.map((index) => curve.orders[index]),
      hovertext: points.map((index) => `${heading(index)}${memory.name} ${size(curve.values[index])}`),
    };
  });
}

function highestPeaks(candidates, memory) {
  let best = [];
  for (const test of candidates) {
    if (!(peakOf(test, memory) >= MiB)) continue;
    if (best.length === SPIKES_A_MEMORY && peakOf(test, memory) <= peakOf(best.at(-1), memory)) continue;
    best = [...best, test].sort((a, b) => peakOf(b, memory) - peakOf(a, memory)).slice(0, SPIKES_A_MEMORY);
  }
  return best;
}

function spikeEntry(spike, memory) {
  const test = spike.test ?? spike;
  const figure = spike.test ? size(spike.peak) : figureText(test, memory.peak_field);
  return el(
    "li",
    {},
    el("span", {}, swatch(memory), `${memory.name} ${figure}`),
    el(
      "span",
      {},
      spike.test && ["the fixture ", code(spike.name), ", set up for "],
      testLink(test),
      quiet(` from ${seconds(test.start)}`, test.worker && ` on ${test.worker}`),
    ),
  );
}

/** Links to the tests and the wide fixtures under the spikes, for those who have no pointer. */
function spikeList(shown, [from, to]) {
  const tick = 1 / run.ticksASecond;
  const isInView = (time) => from - tick <= time && time <= to + tick;
  const setups = run.setups.filter((setup) => isInView(setup.test.start + (setup.from + setup.to) / 2));
  const entries = shown.flatMap((memory) => {
    const inView = tests.filter((test) => isInView(test.start + test.crests[memory.column] * tick));
    const spikes = highestPeaks(memory === HOST ? [...inView, ...setups] : inView, memory);
    return spikes.map((spike) => spikeEntry(spike, memory));
  });
  return entries.length ? entries : el("li", {}, quiet("None reaches 1 MiB."));
}

function startTimeline() {
  const all = lanes.map(plottedLane);
  const whole = highest(all.map((lane) => lane.end)) || 1;
  const shown = memories.filter(
    (memory) => memory === HOST || all.some((lane) => highest(lane.curves[memory.column].values)),
  );
  let range = [0, whole];

  const [legend, plot] = chart("Memory over the run", (width) => {
    const pixels = width - TIMELINE_MARGIN.l - TIMELINE_MARGIN.r;
    const laneHeight = all.length === 1 ? 280 : all.length <= 4 ? 170 : 110;
    const height = laneHeight * all.length;
    const yaxisOf = (row) => (row ? `y${row + 1}` : "y");
    const traces = all.flatMap((lane, row) => laneTraces(lane, shown, range, pixels, yaxisOf(row)));
    const most = highest(traces.map((trace) => highest(trace.y))) || MiB;
    const layout = {
      height: height + TIMELINE_MARGIN.b,
      margin: TIMELINE_MARGIN,
      shapes: [],
      annotations: [],
      hovermode: "x",
      hoverdistance: -1,
      dragmode: "zoom",
      xaxis: axis({
        range: [...range],
        fixedrange: false,
        automargin: false,
        showgrid: false,
        zeroline: false,
        anchor: yaxisOf(all.length - 1),
        ticksuffix: " s",
        exponentformat: "none",
        title: {
          text: `time since ${all.length > 1 ? "each lane's" : "the"} first test`,
          font: { size: 12 },
        },
      }),
    };
    all.forEach((lane, row) => {
      const titleHeight = lane.worker ? LANE_TITLE_HEIGHT : LANE_TITLE_HEIGHT / 2;
      const domain = [1 - (row + 1) / all.length, 1 - (row * laneHeight + titleHeight) / height];
      // One scale for all the lanes, so that a worker out of line stands out.
      layout[yaxisOf(row).replace("y", "yaxis")] = {
        ...sizeAxis(most, laneHeight > 200 ? 6 : 3),
        domain,
        range: [0, most * 1.05],
        automargin: false,
      };
      const marks = sweepMarks(lane, range, pixels, domain);
      layout.shapes.push(...marks.shapes);
      layout.annotations.push(...marks.annotations, {
        text: label(lane.worker, 40),
        font: { color: colour("text") },
        visible: Boolean(lane.worker),
        showarrow: false,
        xref: "paper",
        x: 0,
        xanchor: "left",
        xshift: -TIMELINE_MARGIN.l,
        yref: "paper",
        y: domain[1],
        yanchor: "bottom",
        yshift: 10,
      });
    });
    return { traces, layout, legend: shown, on: { plotly_relayout: dragged } };
  });

  function look(middle, span) {
    const width = Math.min(whole, Math.max(span, 1e-4));
    const from = Math.max(0, Math.min(whole - width, middle - width / 2));
    const zoom = width < whole ? [from, from + width].map((time) => Number(time.toFixed(5))).join("-") : null;
    remember({ ...address(), zoom });
    follow(address());
  }

  async function follow({ zoom = "" }) {
    const [from, to] = zoom.split("-").map(Number);
    const wanted = from < to && from < whole ? [from, Math.min(to, whole)] : [0, whole];
    if (String(wanted) === String(range)) return;
    range = wanted;
    const curves = await fullCurves(); // the page opened with their outlines
    for (const lane of all) lane.curves = curves[lane.number];
    fill(byId("spikes"), spikeList(shown, range));
    plot.draw();
  }

  function dragged(change) {
    const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (from !== undefined && to !== undefined) look((from + to) / 2, to - from);
  }

  fill(byId("spikes"), spikeList(shown, range));
  showWithCharts(byId("timeline-chart"), legend, plot);
  for (const button of byId("timeline").querySelectorAll("button")) {
    const { zoom = 1, pan = 0 } = button.dataset;
    button.addEventListener("click", () => {
      const span = range[1] - range[0];
      look(range[0] + span / 2 + Number(pan) * span, Number(zoom) * span);
    });
  }
  return { follow };
}

// One sweep at a time: its peaks, what builds up, and its learned model.

const MOST_NAMED_CASES = 32;
const MOST_BARS = 250;
const REFERENCES = [
  { name: "expected", field: "expected", colour: "text", glyph: "◇", symbol: "diamond" },
  { name: "allowed", field: "allowed", colour: "text", glyph: "|", symbol: "line" },
  { name: "baseline", field: "before", colour: "text", glyph: "○", symbol: "circle" },
];

/** Tests without parameters are shown together with the others of their file, and are judged so too. */
function groupSweeps() {
  const inLaneOrder = [...lanes.values()].flat();
  const fileOf = (test) => test.nodeid.split("::")[0];
  const groups = groupBy(inLaneOrder, (test) => (test.nodeid === test.sweep ? fileOf(test) : test.sweep));
  const sweeps = [...groups].map(([name, cases]) => {
    const findings = findingsAbout.get(name) ?? [];
    const all = [...findings, ...cases.flatMap((test) => test.findings)].filter(
      (finding) => finding.kind !== "resident",
    );
    const urgency = all.some((finding) => finding.failed) ? 2 : Number(all.length > 0);
    const sweep = { name, cases, findings, urgency, peak: highest(cases.map((test) => test.peak)) };
    sweep.isSpread = cases.some((test) => test.worker !== cases[0].worker);
    for (const test of cases) test.group = sweep;
    return sweep;
  });
  return sweeps.sort((a, b) => b.urgency - a.urgency || b.peak - a.peak);
}

const sweeps = groupSweeps();

function caseName(test) {
  const rest = test.nodeid.startsWith(test.group.name)
    ? test.nodeid.slice(test.group.name.length)
    : test.nodeid;
  return (
    (test.group.isSpread ? `${test.worker} · ` : "") + rest.replace(/^::/, "").replace(/^\[(.*)\]$/, "$1")
  );
}

/** Where there are more cases than pixels for them, each bar is the largest of its neighbours. */
function largestOfNeighbours(rows) {
  const width = Math.ceil(rows.length / MOST_BARS);
  const weight = (row) => sum(Object.values(row.parts));
  const groups = groupBy(rows, (row) => Math.floor(row.position / width));
  return [...groups].map(([index, group]) => ({
    ...group.reduce((best, row) => (weight(row) > weight(best) ? row : best)),
    position: index * width,
  }));
}

/** Stacked bars, one a case: lying and named while the names fit, else standing and numbered. */
function caseBars(title, cases, partsOfCases, colours, references) {
  const rows = largestOfNeighbours(
    cases.map((test, position) => ({ test, position, parts: partsOfCases[position] })),
  );
  const lying = cases.length <= MOST_NAMED_CASES;
  const [along, across] = lying ? ["y", "x"] : ["x", "y"];
  const most = highest(
    rows.flatMap(({ test, parts }) => [
      sum(Object.values(parts)),
      ...references.map(({ field }) => test[field]),
    ]),
  );
  const stacks = [...colours]
    .map(([name, colour]) => ({ name, colour }))
    .filter(({ name }) => rows.some((row) => row.parts[name] > most / 500)); // thinner than a pixel otherwise
  const marks = references.filter(({ field }) => rows.some((row) => row.test[field] != null));

  return chart(title, (width) => {
    const hovertext = rows.map(({ test, parts }) =>
      [
        `<b>${label(caseName(test), width / 9)}</b>`,
        ...stacks.filter(({ name }) => parts[name]).map(({ name }) => `${label(name)} ${size(parts[name])}`),
        ...marks
          .filter(({ field }) => test[field] != null)
          .map(({ name, field }) => `${name} ${size(test[field])}`),
      ].join("<br>"),
    );
    const shared = () => ({
      [along]: rows.map((row) => row.position + 1),
      customdata: rows.map((row) => row.test.order),
      hovertext,
      hoverinfo: "text",
    });
    const bars = stacks.map((stack) => ({
      ...shared(),
      type: "bar",
      name: stack.name,
      orientation: lying ? "h" : "v",
      [across]: rows.map((row) => row.parts[stack.name] ?? 0),
      marker: { color: colour(stack.colour), line: { color: colour("panel"), width: lying ? 1 : 0 } },
    }));
    const markers = marks.map((mark) => {
      const isLine = mark.symbol === "line";
      return {
        ...shared(),
        type: "scatter",
        mode: "markers",
        name: mark.name,
        [across]: rows.map((row) => row.test[mark.field] ?? null),
        marker: {
          symbol: isLine ? (lying ? "line-ns" : "line-ew") : mark.symbol,
          size: lying ? (isLine ? 20 : 8) : 5,
          color: colour("panel"),
          line: { color: colour(mark.colour), width: isLine ? 2 : 1.2 },
        },
      };
    });
    const names = {
      range: [rows.length + 0.5, 0.5],
      tickvals: rows.map((row) => row.position + 1),
      ticktext: rows.map(
        ({ test }) => `${test.findings.length ? "! " : ""}${label(caseName(test), Math.min(40, width / 18))}`,
      ),
    };
    const numbers = { title: { text: "case, in the order run", font: { size: 12 } } };
    return {
      traces: [...bars, ...markers],
      legend: [
        ...stacks,
        ...marks.map((mark) => (mark.symbol === "line" && !lying ? { ...mark, glyph: "–" } : mark)),
      ],
      layout: {
        height: lying ? 44 + 26 * rows.length : 300,
        barmode: "relative",
        bargap: lying ? 0.25 : 0.1,
        hovermode: "closest",
        [`${along}axis`]: axis({ showgrid: false, zeroline: false, ...(lying ? names : numbers) }),
        [`${across}axis`]: sizeAxis(most, width < 420 ? 3 : 5),
      },
    };
  });
}

function peakParts(test) {
  const parts = Object.assign(Object.create(null), test.categories); // a region may be called "constructor"
  const rest = (test.peak ?? 0) - sum(Object.values(parts));
  if (rest > 0) parts.unattributed = (parts.unattributed ?? 0) + rest;
  return parts;
}

function peaksPanel({ cases }) {
  const unmeasured = cases.filter((test) => test.peak == null).length;
  return [
    el("h3", {}, "Peak of each case"),
    unmeasured < cases.length &&
      caseBars("Peak of each case", cases, cases.map(peakParts), categoryColours({ cases }), REFERENCES),
    unmeasured > 0 && note(`Not measured for ${counted(unmeasured, "case")}.`),
    cases.length > MOST_BARS &&
      note(`Each bar is the largest of ${Math.ceil(cases.length / MOST_BARS)} neighbouring cases.`),
  ];
}

/** Running totals, which begin anew for each worker: memory builds up within one process. */
function runningTotals(cases, names, advance) {
  let totals = {};
  return cases.map((test, position) => {
    const earlier = cases[position - 1]?.worker === test.worker ? totals : {};
    totals = Object.fromEntries(names.map((name) => [name, earlier[name] ?? 0]));
    advance(totals, test);
    return totals;
  });
}

/** What a case frees of older memory comes off the causes that can outlast a case. */
function addHostMemory(totals, { causes }) {
  if (!causes) return;
  for (const cause in totals) totals[cause] = Math.max(0, totals[cause] + causes[cause]);
  const fromLive = Math.min(causes.freed, totals.live);
  totals.live -= fromLive;
  totals.native = Math.max(0, totals.native - (causes.freed - fromLive));
}

function addDeviceMemory(totals, { deviceKept }) {
  if (!deviceKept) return;
  totals.pinned = Math.max(0, totals.pinned + (deviceKept.pinned_retained ?? 0) - deviceKept.pinned_released);
  totals.GPU = Math.max(0, totals.GPU + (deviceKept.gpu_retained ?? 0) - deviceKept.gpu_released);
}

function buildUpPanel({ cases, findings }) {
  const title = "Retained so far, by cause";
  const totals = runningTotals(cases, [...CAUSE_COLOURS.keys()], addHostMemory);
  const most = highest(totals.map((parts) => sum(Object.values(parts))));
  const heading = el("h3", {}, title);
  if (!cases.some((test) => test.causes)) return [heading, note("Not measured.")];
  if (most < MiB && !findings.some((finding) => finding.kind === "growth" && finding.memory === "host")) {
    return [heading, note(`Less than 1 MiB built up over ${counted(cases.length, "case")}.`)];
  }
  const released = totals.some((parts) => parts.cycle + parts.pytest >= most / 20);
  return [
    heading,
    caseBars(title, cases, totals, CAUSE_COLOURS, []),
    released &&
      note("Cycles and failed tests' frames count here even where the plugin released them after each case."),
  ];
}

function deviceBuildUpPanel({ cases }) {
  const title = "Pinned and GPU memory retained so far";
  const colours = new Map([
    ["pinned", "orange"],
    ["GPU", "green"],
  ]);
  const totals = runningTotals(cases, [...colours.keys()], addDeviceMemory);
  return (
    totals.some((parts) => parts.pinned + parts.GPU >= MiB) && [
      el("h3", {}, title),
      caseBars(title, cases, totals, colours, []),
    ]
  );
}

function modelPanel({ name, cases }) {
  const model = run.models.find((each) => each.sweep === name);
  if (!model) return false;
  const sizeOf = (test) => model.sizes[test.nodeid];
  const fitted = cases.filter((test) => sizeOf(test) != null && test.peak != null);
  const ends = [0, highest(fitted.map(sizeOf))];
  const isOutlier = (test) => test.findings.some((finding) => finding.kind === "outlier");
  const kinds = [
    {
      name: "case",
      colour: "blue",
      glyph: "●",
      symbol: "circle",
      tests: fitted.filter((test) => !isOutlier(test)),
    },
    {
      name: "outlier",
      colour: "vermilion",
      glyph: "▲",
      symbol: "triangle-up",
      tests: fitted.filter(isOutlier),
    },
  ].filter((kind) => kind.tests.length);
  const line = { name: "learned model", colour: "quiet", dash: "dash" };
  return [
    el("h3", {}, "Peak against size"),
    chart("Peak against size", (width) => ({
      legend: [...kinds, line],
      traces: [
        {
          type: "scatter",
          mode: "lines",
          name: line.name,
          hoverinfo: "skip",
          line: lineStyle(line),
          x: ends,
          y: ends.map((x) => model.intercept + model.slope * x),
        },
        ...kinds.map(({ name, tests, symbol, ...kind }) => ({
          type: "scatter",
          mode: "markers",
          name,
          customdata: tests.map((test) => test.order),
          hoverinfo: "text",
          marker: { color: colour(kind.colour), symbol, size: 9 },
          x: tests.map(sizeOf),
          y: tests.map((test) => test.peak),
          hovertext: tests.map(
            (test) => `<b>${label(caseName(test), width / 9)}</b><br>peak ${size(test.peak)}`,
          ),
        })),
      ],
      layout: {
        height: 280,
        hovermode: "closest",
        xaxis: axis({
          title: { text: label(model.size, width / 8), font: { size: 12 } },
          exponentformat: "SI",
        }),
        yaxis: sizeAxis(highest(fitted.map((test) => test.peak))),
      },
    })),
    note("To hold the sweep to this model, add:"),
    el("pre", { class: "marker" }, model.marker),
  ];
}

function showSweep(sweep) {
  byId("sweep-choice").selectedIndex = sweeps.indexOf(sweep);
  const panels = [peaksPanel, buildUpPanel, deviceBuildUpPanel, modelPanel].map((panel) => panel(sweep));
  return showWithCharts(
    byId("sweep"),
    el(
      "div",
      { class: "charts" },
      panels.filter(Boolean).map((panel) => el("div", {}, panel)),
    ),
    el("div", { class: "cards" }, sweep.findings.map(findingCard)),
  );
}

function startSweeps() {
  const choice = byId("sweep-choice");
  fill(
    choice,
    sweeps.map(({ name, cases, peak, urgency }) =>
      el(
        "option",
        {},
        `${["", "Note: ", "Failed: "][urgency]}${name} (${counted(cases.length, "case")}${peak ? `, up to ${size(peak)}` : ""})`,
      ),
    ),
  );
  choice.addEventListener("change", () => {
    const sweep = sweeps[choice.selectedIndex];
    history.replaceState(null, "", sweepHash(sweep.name));
    showSweep(sweep);
  });
  return showSweep(sweeps[0]);
}

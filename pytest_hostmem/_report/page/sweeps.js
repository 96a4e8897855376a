// One sweep at a time: its peaks, what builds up, and its learned model.

const MOST_NAMED_CASES = 32;
const MOST_BARS = 250;
const MARKS = [
  { name: "expected", glyph: "◇", symbol: "diamond" },
  { name: "allowed", glyph: "|", symbol: "line" },
  { name: "budget", glyph: "▽", symbol: "triangle-down" },
  { name: "baseline", glyph: "○", symbol: "circle" },
].map((mark) => ({ ...mark, colour: "text" }));

const axisTitle = (text) => ({ text, font: { size: 12 } });

/** Adds to each case what the charts call it. */
function labelledCases({ cases }) {
  const isSpread = cases.some((test) => test.lane !== cases[0].lane);
  return cases.map((test, position) => ({
    test,
    position,
    name: (isSpread ? `${test.worker} · ` : "") + test.label + (test.outcome === "rerun" ? " (rerun)" : ""),
  }));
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

/** Where names that were cut short read the same, each begins with its case's number. */
function tickLabels(rows, room) {
  const cut = rows.map(({ name }) => label(name, room));
  const areDistinct = new Set(cut).size === new Set(rows.map(({ name }) => name)).size;
  return rows.map(({ test, name, position }, index) => {
    const text = areDistinct ? cut[index] : `${position + 1}. ${label(name, room - 3)}`;
    return (test.findings.length ? "! " : "") + text;
  });
}

/** Stacked bars, one a case: lying and named while the names fit, else standing and numbered. */
function caseBars(title, cases, colours) {
  const rows = largestOfNeighbours(cases);
  const lying = cases.length <= MOST_NAMED_CASES;
  const [along, across] = lying ? ["y", "x"] : ["x", "y"];
  const most = highest(rows.flatMap((row) => [sum(Object.values(row.parts)), ...Object.values(row.marks)]));
  const stacks = [...colours]
    .map(([name, colour]) => ({ name, colour }))
    .filter(({ name }) => rows.some((row) => row.parts[name] > most / 500)); // thinner than a pixel otherwise
  const marks = MARKS.filter(({ name }) => rows.some((row) => row.marks[name] != null));

  return chart(title, (width) => {
    const hovertext = rows.map((row) =>
      [
        `<b>${label(row.name, width / 9)}</b>`,
        row.headline,
        ...stacks
          .filter(({ name }) => row.parts[name])
          .map(({ name }) => `${label(name)} ${size(row.parts[name])}`),
        ...marks
          .filter(({ name }) => row.marks[name] != null)
          .map(({ name }) => `${name} ${size(row.marks[name])}`),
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
        [across]: rows.map((row) => row.marks[mark.name] ?? null),
        marker: {
          symbol: isLine ? (lying ? "line-ns" : "line-ew") : mark.symbol,
          size: lying ? (isLine ? 20 : 9) : 5,
          color: colour("panel"),
          line: { color: colour(mark.colour), width: isLine ? 2 : 1.2 },
        },
      };
    });
    const names = {
      range: [rows.length + 0.5, 0.5],
      tickvals: rows.map((row) => row.position + 1),
      ticktext: tickLabels(rows, Math.min(40, width / 16)),
    };
    const numbers = { title: axisTitle("case, in the order run") };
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

function peaksPanel(sweep, memory) {
  const title = `${peakTitle(memory)} of each case`;
  const { parts, allowed, budget } = sweep.peaks[memory.key];
  const hasSites =
    memory === HOST || parts.some((each) => Object.keys(each).some((name) => name !== "unattributed"));
  const cases = labelledCases(sweep).map((each) => {
    const { test, position } = each;
    const own = hasSites ? parts[position] : { [memory.name]: peakOf(test, memory) ?? 0 };
    return {
      ...each,
      headline: `${memory.name} peak ${figureText(test, memory.peak_field)}`,
      parts: Object.assign(Object.create(null), own), // a region may be called "constructor"
      marks: {
        expected: memory === HOST ? test.expected : null,
        allowed: allowed[position],
        budget: budget[position],
        baseline: test.changes?.[memory.peak_field]?.before,
      },
    };
  });
  const colours = hasSites ? categoryColours(sweep.regions) : [[memory.name, memory.colour]];
  const unmeasured = cases.filter(({ test }) => peakOf(test, memory) == null).length;
  return part(title, [
    unmeasured < cases.length && caseBars(title, cases, colours),
    unmeasured > 0 && note(`Not measured for ${counted(unmeasured, "case")}.`),
    cases.some(({ test }) => test.changes?.[memory.peak_field]?.live) &&
      note("The baseline is a live peak: compare it with the bar up to the allocator's part."),
    cases.length > MOST_BARS &&
      note(`Each bar is the largest of ${Math.ceil(cases.length / MOST_BARS)} neighbouring cases.`),
  ]);
}

/** A line for each cause in each worker, since memory builds up within one process. */
function buildUpChart(title, sweep, lines) {
  const cases = labelledCases(sweep);
  const counts = new Map();
  const turns = cases.map(({ test }) =>
    counts.set(test.lane, (counts.get(test.lane) ?? 0) + 1).get(test.lane),
  );
  const isSpread = counts.size > 1;
  const style = (cause) => ({ name: cause, colour: CAUSE_COLOURS.get(cause) ?? "grey", dash: "solid" });
  return chart(title, (width) => ({
    legend: [...new Set(lines.map((line) => line.cause))].map(style),
    traces: lines.map(({ cause, cases: positions, totals }) => {
      const { worker } = cases[positions[0]].test;
      const hovertext = (position, index) =>
        `<b>${label(cases[position].name, width / 9)}</b><br>${cause} ${size(totals[index])}`;
      return {
        type: "scatter",
        mode: positions.length <= MOST_NAMED_CASES ? "lines+markers+text" : "lines+text",
        name: label(isSpread ? `${cause} on ${worker}` : cause),
        line: { ...lineStyle(style(cause)), width: 2 },
        x: positions.map((position) => turns[position]),
        y: totals.map((total) => Math.max(total, 0)),
        text: positions.map((_, index) =>
          isSpread && index === positions.length - 1 ? label(worker, 20) : "",
        ),
        textposition: "top left",
        cliponaxis: false,
        customdata: positions.map((position) => cases[position].test.order),
        hoverinfo: "text",
        hovertext: positions.map(hovertext),
      };
    }),
    layout: {
      height: 280,
      hovermode: "closest",
      xaxis: axis({
        title: axisTitle(
          isSpread ? "case, in the order that each worker ran them" : "case, in the order run",
        ),
        dtick: highest(turns) <= 10 ? 1 : undefined,
        showgrid: false,
        zeroline: false,
      }),
      yaxis: sizeAxis(highest(lines.map((line) => highest(line.totals)))),
    },
  }));
}

function buildUpPanel(sweep, key) {
  const title = capitalised(`${memoryName(key)} memory retained so far`);
  const all = sweep.buildUp
    .filter((line) => line.memory === key)
    .map((line) => ({ ...line, cause: line.cause ?? key }));
  const most = highest(all.map((line) => highest(line.totals)));
  const isFinding = sweep.findings.some((finding) => finding.kind === "growth" && finding.memory === key);
  if (most < MiB && !(isFinding && most > 0)) {
    const isMeasured = sweep.cases.some((test) => test.retained != null);
    const text = isMeasured
      ? `Less than 1 MiB built up over ${counted(sweep.cases.length, "case")}.`
      : "Not measured.";
    return key === HOST.key && part(title, note(text));
  }
  const lines = all.filter((line) => highest(line.totals) > most / 100); // the others would lie on the axis
  return part(title, [
    buildUpChart(title, sweep, lines),
    lines.some(({ cause }) => cause === "cycle" || cause === "pytest") &&
      note("Cycles and failed tests' frames count here even where the plugin released them after each case."),
  ]);
}

function modelPanel(sweep) {
  const { model } = sweep;
  if (!model) return false;
  const marker = [
    note("To hold the sweep to this model, add:"),
    el("pre", { class: "marker" }, model.marker),
  ];
  if (model.size != null)
    return part("Host peak against size", [modelChart("Host peak against size", sweep), marker]);
  const level = `The host peak is about ${size(model.intercept + model.slope)}, whatever the parameters.`;
  return part("Learned model", [el("p", {}, level), marker]);
}

function modelChart(title, sweep) {
  const { model } = sweep;
  const sizeOf = ({ position }) => model.sizes[position];
  const heightOf = ({ position }) => model.peaks[position];
  const figure = changeName({ figure: "peak", live: model.isLive });
  const fitted = labelledCases(sweep).filter((each) => sizeOf(each) != null && heightOf(each) != null);
  const ends = [0, highest(fitted.map(sizeOf))];
  const isOutlier = ({ test }) => test.findings.some((finding) => finding.kind === "outlier");
  const kinds = [
    {
      name: model.isLive ? "case's live peak" : "case",
      colour: "blue",
      glyph: "●",
      symbol: "circle",
      cases: fitted.filter((each) => !isOutlier(each)),
    },
    {
      name: "outlier",
      colour: "vermilion",
      glyph: "▲",
      symbol: "triangle-up",
      cases: fitted.filter(isOutlier),
    },
  ].filter((kind) => kind.cases.length);
  const line = { name: "learned model", colour: "quiet", dash: "dash" };
  return chart(title, (width) => ({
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
      ...kinds.map(({ name, cases, symbol, ...kind }) => ({
        type: "scatter",
        mode: "markers",
        name,
        customdata: cases.map(({ test }) => test.order),
        hoverinfo: "text",
        marker: { color: colour(kind.colour), symbol, size: 9 },
        x: cases.map(sizeOf),
        y: cases.map(heightOf),
        hovertext: cases.map(
          (each) => `<b>${label(each.name, width / 9)}</b><br>${figure} ${size(heightOf(each))}`,
        ),
      })),
    ],
    layout: {
      height: 280,
      hovermode: "closest",
      xaxis: axis({
        title: axisTitle(label(model.size, width / 8)),
        exponentformat: "SI",
      }),
      yaxis: sizeAxis(highest(fitted.map(heightOf))),
    },
  }));
}

let chosenSweep;

async function showSweep(sweep) {
  if (sweep === chosenSweep) return;
  chosenSweep = sweep;
  byId("sweep-choice").selectedIndex = sweeps.indexOf(sweep);
  const details = await sweepDetails(sweep);
  if (sweep !== chosenSweep) return;
  const builtUp = new Set([HOST.key, ...details.buildUp.map((line) => line.memory)]);
  const panels = [
    ...rankedMemories(sweep.cases).map(({ memory }) => peaksPanel(details, memory)),
    ...[...builtUp].map((key) => buildUpPanel(details, key)),
    modelPanel(details),
  ];
  showWithCharts(
    byId("sweep"),
    el("p", { class: "name narrow-only" }, breakable(sweep.name)),
    el(
      "div",
      { class: "charts" },
      panels.filter(Boolean).map((panel) => el("div", {}, panel)),
    ),
    cards(details.cards),
  );
}

function startSweeps() {
  const choice = byId("sweep-choice");
  const option = ({ name, cases, urgency, largest: { memory, peak } }) => {
    const upTo = peak ? `, ${memory.name} peak up to ${size(peak)}` : "";
    const shown = name.length > LONGEST_ID / 2 ? withoutFolders(name) : name;
    return el(
      "option",
      {},
      `${["", "Note: ", "Failed: "][urgency]}${shown} (${counted(cases.length, "case")}${upTo})`,
    );
  };
  fill(choice, sweeps.map(option));
  choice.addEventListener("change", () => {
    const sweep = sweeps[choice.selectedIndex];
    remember({ section: "sweeps", sweep: sweep.name });
    showSweep(sweep);
  });
}

// Everything that is known about one test.

const COUNTED_BUDGETS = ["reallocations", "pinned_allocations"];
const SITES_WITH_SOURCE = 5;

const place = (site) => (site?.file == null ? quiet("unknown") : code(`${site.file}:${site.line}`));
const part = (heading, content) => content && content.length !== 0 && [el("h3", {}, heading), content];

function facts(entries) {
  return (
    entries.length > 0 &&
    el(
      "dl",
      { class: "facts" },
      entries.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
    )
  );
}

/** A heading that ends in # is that of a column of numbers. */
function grid(headings, rows) {
  const row = (tag, cells) =>
    el(
      "tr",
      {},
      cells.map((cell, index) => el(tag, { class: headings[index].endsWith("#") ? "number" : "" }, cell)),
    );
  return (
    rows.length > 0 &&
    el(
      "div",
      { class: "scroll", tabindex: 0 },
      el(
        "table",
        {},
        el(
          "thead",
          {},
          row(
            "th",
            headings.map((heading) => heading.replace("#", "")),
          ),
        ),
        el(
          "tbody",
          {},
          rows.map((cells) => row("td", cells)),
        ),
      ),
    )
  );
}

function sourceAround({ file, line, code: fragment }) {
  const saved = run.sources[file] ?? {};
  const lines = [-2, -1, 0, 1, 2]
    .map((offset) => [line + offset, saved[line + offset]])
    .filter(([, text]) => text != null);
  while (lines.at(-1)?.[1].trim() === "") lines.pop();
  if (!lines.length && fragment) lines.push([line, fragment]);
  return el(
    "figure",
    { class: "source" },
    el("figcaption", {}, `${file}:${line}`),
    el(
      "pre",
      { tabindex: 0 },
      lines.map(([number, text]) =>
        el("span", { "data-line": number, class: number === line ? "at" : "" }, text),
      ),
    ),
  );
}

function siteList(test, sites) {
  const colours = categoryColours(test.group);
  const total = sum(sites.map((site) => site.bytes));
  return sites.map((site, rank) =>
    el(
      "div",
      { class: "site" },
      swatch(colours.get(site.category) ?? "grey"),
      el("b", {}, `${site.category} ${size(site.bytes)}`),
      total > 0 && quiet(`${Math.round((100 * site.bytes) / total)}% `),
      site.code && code(site.code),
      site.function && quiet(" in ", code(site.function)),
      site.region && site.region !== site.category && quiet(" in the region ", code(site.region)),
      site.file != null && (rank < SITES_WITH_SOURCE ? sourceAround(site) : quiet(" at ", place(site))),
      site.callers.length > 0 &&
        note(
          "called from ",
          site.callers.map((caller, index) => [index > 0 && " ← ", place(caller)]),
        ),
    ),
  );
}

function headlineFigures(test) {
  const figures = [
    ["Peak", test.peak, peakText(test)],
    test.expected != null && ["Expected", test.expected],
    ["Retained", test.retained],
    ["Warm-up", test.warmup],
    ["Pinned", test.pinned_peak],
    ["GPU", test.gpu_peak],
    ["Children", test.children_peak],
  ].filter(Boolean);
  return el(
    "dl",
    { class: "figures" },
    figures.map(([name, bytes, text = size(bytes)]) =>
      el("div", {}, el("dt", {}, name), el("dd", { class: bytes == null ? "absent" : "" }, text)),
    ),
  );
}

function testTimeline(test) {
  if (!test.timeline.length)
    return note("The test has no samples: it was too short, or they were not saved.");
  const lines = SERIES.map((series, index) => {
    const { times, values } = lineOf(test, index);
    return { ...series, x: times, y: values.map((bytes) => bytes - values[0]) };
  }).filter((line, index) => index === 0 || line.y.some(Boolean));
  if (test.allowed != null) {
    lines.push({
      name: "allowed",
      colour: "text",
      dash: "dash",
      x: [0, highest(lines[0].x)],
      y: [test.allowed, test.allowed],
    });
  }
  const beyondPeak = test.peak != null && highest(lines[0].y) > 1.05 * test.peak + MiB;
  const plot = chart("Memory above the start of the test", () => ({
    legend: lines,
    traces: lines.map(({ name, x, y, ...series }) => ({
      type: "scatter",
      mode: "lines",
      name,
      x,
      y,
      line: lineStyle(series),
      hoverinfo: "text",
      hovertext: y.map((bytes) => `${name} ${size(bytes)}`),
    })),
    layout: {
      height: 220,
      hovermode: "x",
      xaxis: axis({ ticksuffix: " s", showgrid: false, zeroline: false, exponentformat: "none" }),
      yaxis: sizeAxis(highest(lines.map((line) => highest(line.y))), 4),
    },
  }));
  return [
    plot,
    beyondPeak && note("The line includes warm-up and wider fixtures. The peak leaves them out."),
  ];
}

function budgetGrid(test) {
  return grid(
    ["Budget", "Allowed#", "Measured#", "Result"],
    test.checks.map(({ key, limit, figure, status }) => {
      const amount = (value) => (COUNTED_BUDGETS.includes(key) ? String(value) : size(value));
      const result = el(
        "span",
        { class: { over: "bad", "not measured": "unchecked" }[status] ?? "" },
        status,
      );
      return [key, amount(limit), figure != null && amount(figure), result];
    }),
  );
}

function keptFacts({ kept }) {
  const causes = [...CAUSE_COLOURS].filter(([cause]) => Math.abs(kept?.[cause] ?? 0) >= 64 * KiB);
  return facts(
    causes.map(([cause, shade]) => [
      [swatch(shade), cause],
      [
        size(kept[cause]),
        cause === "cycle" && kept.cycle_types.length > 0 && [" in ", code(kept.cycle_types.join(", "))],
      ],
    ]),
  );
}

function transferGrid(test) {
  return grid(
    ["Call", "Count#", "Bytes#", "Host memory", "Line"],
    (test.device?.calls ?? []).map((call) => [
      call.kind.replaceAll("_", " "),
      call.count.toLocaleString("en"),
      size(call.bytes),
      call.pageable != null && (call.pageable ? "pageable" : "pinned"),
      [
        place(call.site),
        call.approximate && quiet(" approximate"),
        call.site?.code && el("div", {}, code(call.site.code)),
      ],
    ]),
  );
}

function processFacts(test) {
  const parts = Object.entries(test.rss_parts ?? {})
    .map(([name, bytes]) => `${name} ${size(bytes)}`)
    .join(", ");
  return facts(
    [
      ["RSS at the start", size(test.rss_start)],
      ["RSS at the end", [size(test.rss_end), parts && quiet(` (${parts})`)]],
      test.device?.gpu_device_wide != null && ["GPU, all processes", size(test.device.gpu_device_wide)],
      test.device?.gpu_warmup > 0 && ["GPU warm-up", size(test.device.gpu_warmup)],
      test.attribution && ["Sites found by", test.attribution],
    ].filter(Boolean),
  );
}

function showTest(test) {
  const dialog = byId("test");
  fill(byId("test-name"), test.nodeid);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  return showWithCharts(
    byId("test-details"),
    el(
      "p",
      { class: "links" },
      el("span", {}, outcomeText(test), ` in ${seconds(test.duration)}`, test.worker && ` on ${test.worker}`),
      el("a", { href: sweepHash(test.group.name) }, "See the sweep"),
    ),
    headlineFigures(test),
    test.lower_bound && note(`The true peak may be higher: ${test.lower_bound}`),
    el("div", { class: "cards" }, test.findings.map(findingCard)),
    part("Where it was stopped", test.stack.slice(0, SITES_WITH_SOURCE).map(sourceAround)),
    part("Memory above the start", testTimeline(test)),
    part("Who held the peak", siteList(test, test.sites)),
    part("Budgets", budgetGrid(test)),
    part(
      "Against the baseline",
      grid(
        ["Figure", "Before#", "After#", "Verdict"],
        test.changes.map((change) => [
          run.figureNames[change.figure],
          size(change.before),
          size(change.after),
          change.verdict,
        ]),
      ),
    ),
    part("What stayed", keptFacts(test)),
    part(
      "Holders",
      grid(
        ["Path", "Holds#", "Memory", "Note"],
        test.holders.map((holder) => [code(holder.path), size(holder.bytes), holder.memory, holder.note]),
      ),
    ),
    part("Who allocated what stayed", siteList(test, test.kept_sites)),
    part(
      "Regrown buffers",
      grid(
        ["Line", "Times#", "In all#", "Largest#"],
        (test.regrowths ?? []).map((each) => [
          [place(each.site), each.approximate && quiet(" approximate")],
          each.count,
          size(each.total),
          size(each.largest),
        ]),
      ),
    ),
    part("Transfers and driver calls", transferGrid(test)),
    test.device?.dropped_calls > 0 &&
      note(`${counted(test.device.dropped_calls, "call")} had no line recorded.`),
    part(
      "Freed, but still charged by the driver",
      grid(
        ["Reference", "Blocks#", "Size#", "Taken at", "Allocated at"],
        (test.device?.unreleased ?? []).map((each) => [
          each.reference,
          each.count,
          size(each.bytes),
          place(each.site),
          place(each.allocated_at),
        ]),
      ),
    ),
    part(
      "Shared memory left behind",
      grid(
        ["Path", "Size#"],
        test.segments.map((each) => [code(each.path), size(each.bytes)]),
      ),
    ),
    part("Parameters", facts(test.params.map(([name, value]) => [name, code(value)]))),
    part("The process", processFacts(test)),
    part("Not measured", facts(Object.entries({ ...run.unmeasured, ...test.unmeasured }))),
  );
}

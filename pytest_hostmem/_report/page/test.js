// Everything that is known about one test.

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

/** A killed test's last record is of its last rise, some time before it died. */
function durationText({ outcome, duration }) {
  if (outcome !== "killed") return ` in ${seconds(duration)}`;
  return duration > 0 && ` after at least ${seconds(duration)}`;
}

function attemptLinks(test) {
  const attempts = attemptsOf(test);
  const entry = (attempt, index) => {
    const text = `attempt ${index + 1}`;
    return attempt.order === test.order
      ? el("b", {}, text)
      : el("a", { href: linkTo(testTarget(attempt)) }, text);
  };
  return attempts.length > 1 && attempts.map(entry);
}

function headlineFigures(test) {
  const figure = (name, field) => [name, test[field], figureText(test, field)];
  const [hostPeak, ...otherPeaks] = memories.map((memory) => figure(peakTitle(memory), memory.peak_field));
  const kept = (name, bytes) => bytes > 0 && [name, bytes, size(bytes)];
  const figures = [
    hostPeak,
    test.live_peak != null && figure("Host live peak", "live_peak"),
    test.expected != null && figure("Host expected", "expected"),
    figure("Host retained", "retained"),
    figure("Host warm-up", "warmup"),
    ...otherPeaks,
    kept("Pinned retained", test.device?.pinned_retained),
    kept("GPU retained", test.device?.gpu_retained),
  ].filter(Boolean);
  return el(
    "dl",
    { class: "figures" },
    figures.map(([name, bytes, text]) =>
      el("div", {}, el("dt", {}, name), el("dd", { class: bytes == null ? "absent" : "" }, text)),
    ),
  );
}

function lowerBoundNotes(test) {
  return Object.entries(test.lowerBounds).map(([field, reason]) => {
    const memory = memories.find((each) => each.peak_field === field);
    const figure = memory ? `${memory.name} peak` : `figure for ${figureName(field)}`;
    return note(`The true ${figure} may be higher: ${reason}`);
  });
}

/** The test's own stretch of its lane, counted from its start. */
function ownLine(test, memory) {
  const { times, values, orders } = test.curves[memory.column];
  const [first, end] = [orders.indexOf(test.order), orders.lastIndexOf(test.order) + 1];
  return {
    ...memory,
    x: times.slice(first, end).map((time) => time - test.start),
    y: values.slice(first, end).map((bytes) => bytes - values[first]),
  };
}

function lineChart(title, lines, xaxis, opening = () => "") {
  return chart(title, () => ({
    legend: lines,
    traces: lines.map(({ name, x, y, ...style }) => ({
      type: "scatter",
      mode: "lines",
      name,
      x,
      y,
      line: lineStyle(style),
      hoverinfo: "text",
      hovertext: y.map((bytes, index) => `${opening(x[index])}${name} ${size(bytes)}`),
    })),
    layout: {
      height: 220,
      hovermode: "x",
      xaxis: axis({ showgrid: false, zeroline: false, ...xaxis }),
      yaxis: sizeAxis(highest(lines.map((line) => highest(line.y.map(Math.abs)))), 4),
    },
  }));
}

function testTimeline(test) {
  const curves = memories
    .map((memory) => ownLine(test, memory))
    .filter((line) => line.y.some(Boolean) || (line.key === HOST.key && line.y.length));
  if (!curves.length) return false;
  const limit = (name, bytes, colour, dash) =>
    bytes != null && { name, colour, dash, x: [0, test.duration], y: [bytes, bytes] };
  const lines = [
    ...curves,
    limit("host allowed", test.allowed, "text", "dash"),
    ...curves.map(({ name, budget, colour }) =>
      limit(`${name} budget`, test.budgets[budget], colour, "longdash"),
    ),
  ].filter(Boolean);
  const plot = lineChart("Memory above the start of the test", lines, {
    ticksuffix: " s",
    exponentformat: "none",
  });
  const isBeyondPeak = (line) =>
    peakOf(test, line) != null && highest(line.y) > 1.05 * peakOf(test, line) + MiB;
  return [
    plot,
    curves.some(isBeyondPeak) && note("A line includes warm-up and wider fixtures. A peak leaves them out."),
    !test.sampled && note("The test has no samples, so only its start, its peak and its end are known."),
  ];
}

/** Each memory after each marked step, counted from the end of the warm-up. */
function stepChart({ steps, budgets }) {
  if (!steps) return false;
  const { levels, warmup, count, growth } = steps;
  const start = levels.find((level) => level.step === warmup);
  const curves = memories
    .filter(({ key }) => start[key] != null)
    .map((memory) => {
      const known = levels.filter((level) => level[memory.key] != null);
      const y = known.map((level) => level[memory.key] - start[memory.key]);
      return { ...memory, x: known.map((level) => level.step), y };
    })
    .filter((line) => line.key === HOST.key || line.y.some(Boolean));
  const allowed = budgets.step_growth != null && {
    name: "budget",
    colour: "text",
    dash: "longdash",
    x: [warmup, count],
    y: [0, budgets.step_growth * (count - warmup)],
  };
  const plot = lineChart(
    "Memory after each step",
    [...curves, allowed].filter(Boolean),
    { title: { text: "step" }, tickformat: ",d", ...(count < 10 && { dtick: 1 }) },
    (step) => `after step ${step}: `,
  );
  const kept = memories
    .filter(({ key }) => growth[key] > 0)
    .map(({ key }) => `${size(growth[key])} of ${memoryName(key)} memory`)
    .concat(growth.tmpfs ? [`${size(growth.tmpfs)} of shared memory`] : []);
  return [
    plot,
    note(
      `${counted(count, "step")}. Zero is where the warm-up ended, after step ${warmup}. `,
      `A later step keeps ${kept.length ? `${kept.join(" and ")} on average` : "nothing"}. `,
      "The lines also include values that are replaced, caches and free heap.",
    ),
  ];
}

function budgetGrid(test) {
  return grid(
    ["Budget", "Memory", "Allowed#", "Measured#", "Result"],
    test.checks.map(({ key, limit, figure, status }) => {
      const memory = memoryName(memories.find((each) => each.budget === key)?.key ?? run.budgets[key].memory);
      const amount = (value) => (run.budgets[key].isCount ? String(value) : size(value));
      const result = el("span", { class: { over: "bad", within: "" }[status] ?? "unchecked" }, status);
      const measured = figure != null && (status === "not measured" ? "≥ " : "") + amount(figure);
      return [key, memory, amount(limit), measured, result];
    }),
  );
}

function keptFacts({ kept }) {
  const causes = [...CAUSE_COLOURS].filter(([cause]) => Math.abs(kept?.[cause] ?? 0) >= 64 * KiB);
  return facts(
    causes.map(([cause, shade]) => [
      [swatch({ colour: shade }), cause],
      [
        size(kept[cause]),
        cause === "cycle" && kept.garbage?.types && [" in ", code(kept.garbage.types.join(", "))],
        cause === "unknown" && kept.unknown_because && quiet(` because ${kept.unknown_because}`),
      ],
    ]),
  );
}

function holderGrid({ holders }) {
  const lineOf = (role, site) => site && el("div", {}, quiet(role), " ", place(site));
  return grid(
    ["Path", "Holds#", "Memory", "Lines", "Note"],
    holders.map((holder) => [
      code(holder.path),
      size(holder.bytes),
      memoryName(holder.memory),
      [lineOf("allocated at", holder.allocated_at), lineOf("stored at", holder.stored_at)],
      [holder.contents, holder.note].filter(Boolean).join("; "),
    ]),
  );
}

function childParts(test) {
  return [
    part(
      "Child processes",
      grid(
        ["Child", "Own peak#", "GPU#", "Pinned#", "Cut short after"],
        test.children.map((child) => [
          child.role,
          size(child.peak),
          child.gpu_peak > 0 && size(child.gpu_peak),
          child.pinned_peak > 0 && size(child.pinned_peak),
          child.cut_short_at && place(child.cut_short_at),
        ]),
      ),
    ),
    test.children.map((child, index) => sitesPart(test, `child ${index}`, `Who held the peak of ${child.role}`)),
  ];
}

function warmupGrid(test) {
  return grid(
    ["Line", "Size#", "Module or function"],
    test.warmup_sites.map((site) => [
      [place(site), approximately(site), site.code && el("div", {}, code(site.code))],
      size(site.bytes),
      site.function && code(site.function),
    ]),
  );
}

function changeGrid({ changes = {} }) {
  return grid(
    ["Figure", "Before#", "After#", "Verdict"],
    Object.values(changes).map((change) => [
      changeName(change),
      size(change.before),
      size(change.after),
      verdictText(change),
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
      [place(call.site), approximately(call), call.site?.code && el("div", {}, code(call.site.code))],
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
      ...Object.entries(test.warmup_parts).map(([what, bytes]) => [
        "Host warm-up",
        [size(bytes), quiet(` for ${what}`)],
      ]),
      test.dropped > 0 && ["Not recorded", counted(test.dropped, "block")],
      test.attribution && ["Sites found by", test.attribution],
    ].filter(Boolean),
  );
}

function showTest(test) {
  const dialog = byId("test");
  fill(byId("test-name"), test.nodeid);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  showWithCharts(
    byId("test-details"),
    el(
      "p",
      { class: "links" },
      el("span", {}, outcomeText(test), durationText(test), test.worker && ` on ${test.worker}`),
      attemptLinks(test),
      el("a", { href: linkTo({ sweep: test.sweep.name }) }, "See the sweep"),
    ),
    headlineFigures(test),
    lowerBoundNotes(test),
    cards([...test.cards, ...(hasFailed(test.sweep) ? test.sweep.cards : [])]),
    part(
      "Where it was stopped",
      test.stack.slice(0, SITES_WITH_SOURCE).map((frame) => sourceAround(frame, test.sources)),
    ),
    part("Memory after each step", stepChart(test)),
    part("Memory above the start", testTimeline(test)),
    peakParts(test),
    childParts(test),
    part("Budgets", budgetGrid(test)),
    part("Against the baseline", changeGrid(test)),
    part("Host memory that stayed", keptFacts(test)),
    part("Holders", holderGrid(test)),
    part("Warm-up, which the peak leaves out", warmupGrid(test)),
    sitesPart(test, "retained", "Who allocated the host memory that stayed"),
    part(
      "Regrown buffers",
      grid(
        ["Line", "Times#", "In all#", "Largest#"],
        (test.regrowths ?? []).map((each) => [
          [place(each.site), approximately(each)],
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
          [place(each.site), approximately(each)],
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

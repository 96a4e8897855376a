// The run, as page_data.py packed it. Only the overview is unpacked before the page is drawn.

function inflated(name) {
  const text = atob(byId(`data-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

const unpacked = new Map();

function unpack(name) {
  if (!unpacked.has(name)) unpacked.set(name, inflated(name).json());
  return unpacked.get(name);
}

/**
 * Plotly is most of the work of opening the page. From a blob, and with this hint, Chromium compiles it on
 * another thread meanwhile. A CI server's policy may allow only inline scripts.
 */
function startScript(text) {
  const src = URL.createObjectURL(
    new Blob(["//# allFunctionsCalledOnLoad\n", text], { type: "text/javascript;charset=utf-8" }),
  );
  const add = (fields) => document.head.append(Object.assign(document.createElement("script"), fields));
  return new Promise((resolve) => add({ src, onload: resolve, onerror: () => resolve(add({ text })) }));
}

const plotlyLoaded = startScript(await inflated("plotly").text());
const run = await unpack("overview");

// Each memory has its own dash, so that colour is never the only cue.
const MEMORY_STYLES = {
  host: { colour: "blue", dash: "solid" },
  pinned: { colour: "orange", dash: "dash" },
  gpu: { colour: "green", dash: "dot" },
  children: { colour: "purple", dash: "dashdot" },
};
const memories = run.memories.map((memory, column) => ({ ...memory, ...MEMORY_STYLES[memory.key], column }));
const [HOST] = memories;
const memoryName = (key) => memories.find((memory) => memory.key === key)?.name ?? key;
const peakOf = (test, memory) => test[memory.peak_field];
const peakTitle = (memory) => capitalised(`${memory.name} peak`);
const figureText = (test, field) =>
  (test[field] != null && test.atLeast.includes(field) ? "≥ " : "") + size(test[field]);

/** The memories with their highest peak in any of `tests`, the largest first. */
function rankedMemories(tests) {
  const peakIn = (memory) => tests.reduce((most, test) => Math.max(most, peakOf(test, memory) ?? 0), 0);
  return memories
    .map((memory) => ({ memory, peak: peakIn(memory) }))
    .filter(({ memory, peak }) => peak > 0 || memory === HOST)
    .sort((a, b) => b.peak - a.peak);
}

const tests = run.tests.nodeid.map((_, order) => ({ order }));
for (const [name, column] of Object.entries(run.tests)) {
  column.forEach((value, order) => (tests[order][name] = value));
}

const lanes = run.lanes.map((lane, number) => ({ ...lane, number, tests: [] }));
for (const test of tests) {
  test.lane = lanes[test.laneNumber];
  test.worker = test.lane.worker;
  test.start = test.span[0] / run.ticksASecond;
  test.duration = test.span[1] / run.ticksASecond;
  test.lane.tests.push(test);
}
lanes.sort((a, b) => (a.worker ?? "").localeCompare(b.worker ?? "", "en", { numeric: true }));

for (const setup of run.setups) {
  setup.test = tests[setup.order];
  (setup.test.setups ??= []).push(setup);
}

const changes = (run.changes ?? []).map(([order, figure, before, after, verdict, live]) => {
  const change = { test: tests[order], figure, before, after, verdict, live };
  (change.test.changes ??= {})[figure] = change;
  return change;
});

/** Tests without parameters are shown together with the others of their file, and are judged so too. */
const sweeps = run.sweeps
  .map(({ name, orders, labels, findings }, order) => {
    const cases = orders.map((order) => tests[order]);
    const all = [...findings, ...cases.flatMap((test) => test.findings)];
    const urgency = all.some(({ failed }) => failed) ? 2 : Number(all.some(({ accepted }) => !accepted));
    const sweep = { name, order, cases, findings, urgency, largest: rankedMemories(cases)[0] };
    cases.forEach((test, position) => Object.assign(test, { sweep, label: labels[position] }));
    return sweep;
  })
  .sort((a, b) => b.urgency - a.urgency || b.largest.peak - a.largest.peak);

const blockOf = (kind, { order }) => unpack(`${kind}-${Math.floor(order / run.blockLengths[kind])}`);

async function sweepDetails(sweep) {
  return { ...sweep, ...(await blockOf("sweeps", sweep))[sweep.order % run.blockLengths.sweeps] };
}

async function testDetails(test) {
  const [block, sweep, curves, sources] = await Promise.all([
    blockOf("tests", test),
    sweepDetails(test.sweep),
    fullCurves(),
    unpack("sources"),
  ]);
  const own = block.tests[test.order % run.blockLengths.tests];
  return { ...test, ...own, sweep, sources, frames: [...block.frames], curves: curves[test.lane.number] };
}

/** One memory in one lane: each point's seconds, absolute bytes, and the `order` of its test. */
function curveOf({ tickSteps, kib, testSteps }) {
  let [tick, order] = [0, 0];
  return {
    times: tickSteps.map((step) => (tick += step) / run.ticksASecond),
    values: kib.map((amount) => amount * KiB),
    orders: testSteps.map((step) => (order += step)),
  };
}

let allCurves;
const fullCurves = () => (allCurves ??= unpack("curves").then((all) => all.map((lane) => lane.map(curveOf))));

/** A test that was rerun has several records, and the last is the one that counted. */
const attemptsOf = (test) =>
  test.sweep.cases.filter((other) => other.nodeid === test.nodeid && other.lane === test.lane);

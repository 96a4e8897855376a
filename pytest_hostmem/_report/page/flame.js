// Flame graphs of the stacks that stacks.py builds, with zoom and search.

const ROW_HEIGHT = 24;
const NARROWEST_FRAME = 2; // pixels; zooming in brings out the narrower ones
const CHARACTER_WIDTH = 7.4;
const FRAME_KINDS = {
  user: { name: "your code", colour: "user-tint" },
  approximate: { name: "your code, approximate", colour: "user-tint", hatched: true },
  library: { name: "library", colour: "library-tint" },
  native: { name: "native", colour: "native-tint" },
  blocks: { name: "blocks", colour: "blocks-tint" },
  holder: { name: "holder", colour: "holder-tint" },
  other: { name: "no line", colour: "inset" },
};
const GROWN = { name: "grew", colour: "grown-tint" };
const NOT_GROWN = { name: "did not grow", colour: "inset" };
const MATCHED = { name: "match", colour: "match-tint" };

const isUsers = ([kind]) => kind === "user" || kind === "approximate";
const frameText = ([kind, name, file, line]) =>
  (kind === "approximate" ? "≈ " : "") +
  [name, file != null && `${file}:${line}`].filter(Boolean).join(" · ");

/** `stacks` and `before` are lists of [numbers in `frames`, bytes]. */
function stackTree(frames, stacks, before) {
  const nodeOf = (frame, parent) => ({ frame, parent, bytes: 0, before: 0, children: new Map() });
  const top = nodeOf(["other", "all"], null);
  for (const [field, list] of Object.entries({ bytes: stacks, before })) {
    for (const [numbers, bytes] of list) {
      let node = top;
      node[field] += bytes;
      for (const number of numbers) {
        if (!node.children.has(number)) node.children.set(number, nodeOf(frames[number], node));
        node.wasParent ||= field === "before";
        node = node.children.get(number);
        node[field] += bytes;
      }
    }
  }
  return top;
}

const childrenOf = (node) => [...node.children.values()].filter((child) => child.bytes > 0);
const ancestorsOf = (node) => (node.parent ? [...ancestorsOf(node.parent), node.parent] : []);

/** Null where the baseline's stack ended above this frame, and so says nothing about it. */
function growthOf(node) {
  if (!node.parent) return node.bytes - node.before;
  const isKnown = node.parent.wasParent || (node.parent.before === 0 && growthOf(node.parent) !== null);
  return isKnown && node.frame[0] !== "blocks" ? node.bytes - node.before : null;
}

/** The outermost frames that hold `words`, so that their bytes can be added. */
function matchesIn(node, words) {
  return childrenOf(node).flatMap((child) => (holdsWords(child, words) ? [child] : matchesIn(child, words)));
}

/** A finding names one entry of a holder, and a frame the whole container. */
function holdsWords({ frame }, words) {
  const [kind, name, , , alias] = frame;
  const text = `${frameText(frame)} ${alias ?? ""}`.toLowerCase();
  if (kind === "holder" && words.startsWith(name.toLowerCase())) return true;
  return words !== "" && words.split(/\s+/).every((word) => text.includes(word));
}

/** Where an arrow key leads from a frame. */
function neighbour(node, key) {
  const widestFirst = (parent) => childrenOf(parent).sort((a, b) => b.bytes - a.bytes);
  const siblings = node.parent ? widestFirst(node.parent) : [];
  const beside = (step) => siblings[siblings.indexOf(node) + step];
  return { ArrowUp: node.parent, ArrowDown: widestFirst(node)[0], ArrowLeft: beside(-1), ArrowRight: beside(1) }[key];
}

/** The frame in focus at full width, under its callers and over all that is wide enough beneath it. */
function visibleRows(focus, width) {
  const rows = [...ancestorsOf(focus), focus].map((node, depth) => ({ node, depth, bytes: focus.bytes }));
  for (let index = rows.length - 1; index < rows.length; index++) {
    const { node, depth } = rows[index];
    const wide = childrenOf(node).filter((child) => (child.bytes / focus.bytes) * width >= NARROWEST_FRAME);
    rows.push(...wide.map((child) => ({ node: child, depth: depth + 1, bytes: child.bytes })));
  }
  return rows;
}

function icicle(rows, width, { top, styleOf, showsGrowth }) {
  const ids = new Map(rows.map(({ node }, index) => [node, String(index)]));
  const growthText = (node) => (showsGrowth && growthOf(node) ? signedSize(growthOf(node)) : null);
  function text({ node, bytes }) {
    const room = Math.floor(((bytes / rows[0].bytes) * width - 8) / CHARACTER_WIDTH);
    const [kind, name, file, line] = node.frame;
    const brief = frameText([kind, name, file && withoutFolders(file), line]);
    const words = [growthText(node), brief, !node.parent && size(node.bytes)];
    const whole = [...printable(words.filter(Boolean).join(" "))];
    const shown = whole.length > room ? [...whole.slice(0, room - 1), "…"] : whole;
    const escaped = room < 4 ? "" : label(shown.join(""), Infinity);
    return isUsers(node.frame) && escaped ? `<b>${escaped}</b>` : escaped;
  }
  const hovertext = ({ node }) =>
    [
      ...(printable(frameText(node.frame)).match(new RegExp(`.{1,${Math.floor(width / 9)}}`, "gsu")) ?? [])
        .slice(0, 6)
        .map((line) => label(line, Infinity)),
      `${size(node.bytes)}, ${percent(node.bytes / top.bytes)}`,
      ...(growthText(node) ? [`${growthText(node)} against the baseline`] : []),
    ].join("<br>");
  const colours = rows.map(({ node }) => colour(styleOf(node).colour));
  return {
    type: "icicle",
    branchvalues: "total",
    ids: [...ids.values()],
    labels: [...ids.values()],
    parents: rows.map(({ node }) => ids.get(node.parent) ?? ""),
    values: rows.map((row) => row.bytes),
    text: rows.map(text),
    textinfo: "text",
    textposition: "middle left",
    textfont: { family: "ui-monospace, Menlo, Consolas, monospace", size: 12, color: colour("text") },
    hovertext: rows.map(hovertext),
    hoverinfo: "text",
    tiling: { orientation: "v", pad: 0 },
    pathbar: { visible: false },
    leaf: { opacity: 1 },
    marker: {
      colors: colours,
      line: { color: colour("panel"), width: 1 },
      pattern: {
        shape: rows.map(({ node }) => (node.frame[0] === "approximate" ? "/" : "")),
        fillmode: "replace",
        bgcolor: colours,
        fgcolor: colour("panel"),
        fgopacity: 0.5,
      },
    },
  };
}

/** `before` is the baseline's stacks, where it has them. `extras` go among the controls. */
function flameGraph(title, frames, stacks, { before, extras } = {}) {
  const top = stackTree(frames, stacks, before ?? []);
  const search = el("input", {
    type: "search",
    placeholder: "Search; Enter zooms",
    "aria-label": `Search: ${title}`,
  });
  const reset = el("button", { type: "button" }, "Whole graph");
  const growth = el("input", { type: "checkbox" });
  const status = el("span", { class: "quiet", role: "status" });
  const words = () => search.value.trim().toLowerCase();
  growth.checked = before != null;
  let [focus, rows] = [top, []];

  function styleOf(node) {
    if (holdsWords(node, words())) return MATCHED;
    if (!growth.checked) return FRAME_KINDS[node.frame[0]];
    if (growthOf(node) === null) return styleOf(node.parent) === GROWN ? GROWN : NOT_GROWN;
    return growthOf(node) >= top.bytes / 100 ? GROWN : NOT_GROWN; // less is not worth a colour
  }

  const [legend, plot] = chart(title, (width) => {
    rows = visibleRows(focus, width);
    const styles = new Set(rows.slice(1).map(({ node }) => styleOf(node)));
    const matched = sum(matchesIn(top, words()).map((node) => node.bytes));
    const found = matched
      ? `Matches hold ${size(matched)}, ${percent(matched / top.bytes)}.`
      : "No frame matches.";
    const where =
      focus === top ? "Click a frame, or use the arrow keys, to zoom." : `${frameText(focus.frame)}: ${size(focus.bytes)}`;
    fill(status, words() ? found : where);
    reset.disabled = focus === top;
    return {
      traces: [icicle(rows, width, { top, styleOf, showsGrowth: growth.checked })],
      legend: [...Object.values(FRAME_KINDS), GROWN, NOT_GROWN, MATCHED].filter((style) => styles.has(style)),
      layout: { height: ROW_HEIGHT * (rows.at(-1).depth + 1), margin: { l: 0, r: 0, t: 0, b: 0 } },
      on: {
        plotly_icicleclick: ({ points }) => {
          zoom(rows[points[0].id].node);
          return false; // Plotly's own zoom would keep the labels that were cut for narrower frames
        },
      },
    };
  });

  function zoom(node) {
    focus = node;
    plot.draw();
  }

  plot.tabIndex = 0;
  plot.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    zoom(neighbour(focus, event.key) ?? focus);
  });
  search.addEventListener("input", () => plot.draw());
  search.addEventListener("keydown", ({ key }) => {
    const matches = key === "Enter" ? matchesIn(top, words()).sort((a, b) => b.bytes - a.bytes) : [];
    if (matches.length) zoom(matches[(matches.indexOf(focus) + 1) % matches.length]);
  });
  growth.addEventListener("change", () => plot.draw());
  reset.addEventListener("click", () => zoom(top));
  const toggle = before != null && el("label", {}, growth, " Show what grew");
  return el(
    "div",
    { class: "flame" },
    el("div", { class: "controls" }, search, reset, extras, toggle, status),
    legend,
    plot,
  );
}

/** The file that speedscope.py writes, for one peak. */
function speedscopeButton(name, frames, stacks) {
  const button = el("button", { type: "button" }, "Save for speedscope");
  button.addEventListener("click", () => {
    const used = [...new Set(stacks.flatMap(([numbers]) => numbers))];
    const weights = stacks.map(([, bytes]) => bytes);
    const samples = stacks.map(([numbers]) => numbers.map((number) => used.indexOf(number)));
    const file = {
      ...run.speedscopeHeader,
      shared: { frames: used.map((number) => ({ name: printable(frameText(frames[number])) })) },
      profiles: [
        { type: "sampled", name, unit: "bytes", startValue: 0, endValue: sum(weights), samples, weights },
      ],
    };
    const href = `data:application/json,${encodeURIComponent(JSON.stringify(file))}`;
    el("a", { href, download: "peak.speedscope.json" }).click();
  });
  return button;
}

function showHeld() {
  const { frames, stacks, equations } = run.held;
  if (!equations.length) return fill(byId("held-chart"), note("Not measured."));
  showWithCharts(
    byId("held-chart"),
    stacks.length > 0
      ? flameGraph("Host memory held at the end", frames, stacks)
      : el("p", {}, "Nothing of any size was still held."),
    equations.map((equation) => note(`From the first test to the last, ${equation}.`)),
  );
}

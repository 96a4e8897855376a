// Who held a test's memory: a flame graph, then each site with its source and what lies beneath it.

const SITES_WITH_SOURCE = 5;
const STACKS_A_SITE = 4;

const place = (site) => (site?.file == null ? quiet("unknown") : code(`${site.file}:${site.line}`));
const approximately = (record) => record.approximate && [" ", el("span", { class: "tag" }, "approximate")];

function sourceAround({ file, line, code: fragment }, sources) {
  const saved = sources[file] ?? {};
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

/** The sizes, scaled down if they must be, and the room that they leave. */
function fitted(sizes, room) {
  const total = sum(sizes);
  if (total <= room || !total) return [sizes, room - total];
  const rest = sizes.slice(1).map((bytes) => Math.floor((bytes * room) / total));
  return [[room - sum(rest), ...rest], 0];
}

/** As in stacks.py: each path below a site's line, its bytes, and any callers of its own. Blocks are added to `frames`. */
function stacksBeneath(parts, bytes, frames) {
  const [shares, unexplained] = fitted(
    parts.map(([bytes]) => bytes),
    bytes,
  );
  const stacks = parts.flatMap(([, above, path, ...blocks], part) => {
    const [held, inSmallBlocks] = fitted(
      blocks.map(([count, each]) => count * each),
      shares[part],
    );
    const ofBlocks = blocks.map(([count, each, explained], index) => {
      const name = `${count.toLocaleString("en")} × ${size(each)}${explained ? ` (${explained})` : ""}`;
      return [[...path, frames.push(["blocks", name]) - 1], held[index], above];
    });
    return [...ofBlocks, [path, inSmallBlocks, above]];
  });
  return [...stacks, [[], unexplained]].filter(([, bytes]) => bytes > 0);
}

/** A site as page_data.py packs it, with its fields again. */
function siteOf([category, region, bytes, above, parts], frames) {
  const beneath = stacksBeneath(parts, bytes, frames);
  const [{ kind, ...own }, ...callers] = above
    .map((number) => frames[number])
    .map(([kind, code, file, line]) => ({ kind, ...(file != null && { code, file, line }) }))
    .reverse();
  return {
    ...own,
    category,
    region,
    callers,
    approximate: kind === "approximate",
    bytes,
    stacks: beneath.map(([numbers, bytes, own]) => [[...(own ?? above), ...numbers], bytes]),
    beneath: beneath.map(([numbers, bytes]) => ({ bytes, path: numbers.map((number) => frames[number]) })),
  };
}

function beneathList(site) {
  const paths = site.beneath
    .filter(({ path, bytes }) => path.length && bytes >= site.bytes / 100) // less is the blocks' rounding to pages
    .sort((a, b) => b.bytes - a.bytes);
  const entry = ({ bytes, path }) =>
    el(
      "li",
      {},
      el("span", { class: "number" }, size(bytes)),
      el(
        "span",
        {},
        path.map(([kind, name], index) => [index > 0 && " → ", el("span", { class: `name ${kind}` }, name)]),
      ),
    );
  const rest = paths.slice(STACKS_A_SITE);
  const others = { bytes: sum(rest.map(({ bytes }) => bytes)), path: [["other", `${rest.length} more`]] };
  const shown = rest.length > 1 ? [...paths.slice(0, STACKS_A_SITE), others] : paths;
  return (
    shown.length > 0 && el("ul", { class: "beneath", "aria-label": "Beneath this line" }, shown.map(entry))
  );
}

function siteList(test, sites) {
  const colours = categoryColours(test.sweep.regions);
  const total = sum(sites.map((site) => site.bytes));
  return sites.map((site, rank) =>
    el(
      "div",
      { class: site.approximate ? "site approximate" : "site" },
      swatch({ colour: colours.get(site.category) ?? "grey", hatched: site.approximate }),
      el("b", {}, `${site.category} ${site.approximate ? "≈ " : ""}${size(site.bytes)}`),
      total > 0 && quiet(` ${percent(site.bytes / total)} `),
      site.code && code(site.code),
      site.category === "allocator" && quiet("· freed, but still resident"),
      site.region && site.region !== site.category && quiet(" in the region ", code(site.region)),
      site.file != null && rank >= SITES_WITH_SOURCE && quiet(" at ", place(site)),
      approximately(site),
      site.file != null && rank < SITES_WITH_SOURCE && sourceAround(site, test.sources),
      beneathList(site),
      site.callers.length > 0 &&
        note(
          "called from ",
          site.callers.map((caller, index) => [index > 0 && " ← ", place(caller)]),
        ),
    ),
  );
}

/** `field` is a memory's peak, or "retained". */
function sitesPart(test, field, title, extras) {
  const sites = (test.sites[field] ?? []).map((packed) => siteOf(packed, test.frames));
  const stacks = sites.flatMap((site) => site.stacks);
  return part(
    title,
    sites.length > 0 && [
      stacks.some(([numbers]) => test.frames[numbers.at(-1)][0] !== "other") &&
        flameGraph(title, test.frames, stacks, {
          before: test.baselineStacks[field],
          extras: extras?.(stacks),
        }),
      siteList(test, sites),
      sites.some((site) => site.approximate) &&
        note("An approximate site is the line that was running when memory rose. Another may have taken it."),
    ],
  );
}

function peakParts(test) {
  return rankedMemories([test]).map(({ memory, peak }) => {
    const title = `Who held the ${memory.name} peak`;
    const name = `${memory.name} peak of ${test.nodeid}${test.worker ? ` on ${test.worker}` : ""}`;
    const known = sitesPart(test, memory.peak_field, title, (stacks) =>
      speedscopeButton(name, test.frames, stacks),
    );
    return known || (peak >= MiB && part(title, note(`No line was recorded for these ${size(peak)}.`)));
  });
}

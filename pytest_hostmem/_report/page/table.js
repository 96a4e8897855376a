// The tables of tests and of changes, drawn a page at a time.

const PAGE_LENGTH = 25;

const hasFailed = (sweep) => sweep.findings.some(({ failed }) => failed);

function outcomeText({ outcome, sweep }) {
  if (["failed", "error", "killed"].includes(outcome)) return el("span", { class: "bad" }, outcome);
  return el("span", {}, outcome, hasFailed(sweep) && el("span", { class: "bad" }, " (its sweep failed)"));
}

const verdictText = ({ verdict }) => el("span", { class: verdict === "regressed" ? "bad" : "" }, verdict);
const cellClass = (column) => ({ class: column.numeric ? "number" : "" });
const header = (column, content = column.name) => el("th", { scope: "col", ...cellClass(column) }, content);

/** Fills in the template's `paged_table`, and gives the function that sets its rows. */
function pagedTable(parent, noun, columns, headers, turned = () => {}) {
  const [previous, next] = parent.querySelectorAll(".controls button");
  let [rows, first] = [[], 0];

  function show(newRows, number = 1) {
    const last = Math.ceil(newRows.length / PAGE_LENGTH);
    [rows, first] = [newRows, Math.max(Math.min(number, last) - 1, 0) * PAGE_LENGTH];
    const page = rows.slice(first, first + PAGE_LENGTH);
    const cells = (row) =>
      columns.map((column) => el("td", { ...cellClass(column), "data-name": column.name }, column.cell(row)));
    fill(
      parent.querySelector("tbody"),
      page.map((row) => el("tr", {}, cells(row))),
    );
    fill(
      parent.querySelector("[role=status]"),
      page.length
        ? `${first + 1} to ${first + page.length} of ${counted(rows.length, noun)}`
        : `No ${noun} matches.`,
    );
    previous.disabled = first === 0;
    next.disabled = first + PAGE_LENGTH >= rows.length;
  }

  fill(parent.querySelector("thead"), el("tr", {}, headers));
  function turn(by) {
    const number = first / PAGE_LENGTH + 1 + by;
    show(rows, number);
    turned(number);
  }
  previous.addEventListener("click", () => turn(-1));
  next.addEventListener("click", () => turn(1));
  return show;
}

function startChangeTable() {
  const columns = [
    { name: "Test", cell: ({ test }) => [testLink(test), test.worker && quiet(` on ${test.worker}`)] },
    { name: "Figure", cell: changeName },
    { name: "Before", numeric: true, cell: ({ before }) => size(before) },
    { name: "After", numeric: true, cell: ({ after }) => size(after) },
    { name: "Change", numeric: true, cell: ({ before, after }) => signedSize(after - before) },
    { name: "Verdict", cell: verdictText },
  ];
  const moved = changes.filter((change) => change.verdict !== "same");
  const headers = columns.map((column) => header(column));
  if (moved.length) pagedTable(byId("change-table"), "change", columns, headers)(moved);
  else byId("change-table").remove();
}

const figureName = (figure) =>
  figure === "retained" ? "host retained" : (run.figureNames[figure] ?? figure);

const changeName = ({ figure, live }) => (live ? "live " : "") + figureName(figure);

/** The test's own findings, then those of its sweep. */
function remarks(test) {
  const status = ({ failed, accepted }) => (failed ? " (failed)" : accepted ? " (accepted)" : "");
  const named = (finding) => finding.kind.replaceAll("_", " ") + status(finding);
  const all = [
    ...test.findings.map(named),
    ...test.sweep.findings.map((finding) => `sweep: ${named(finding)}`),
    ...(test.unchecked ? ["budget not measured"] : []),
  ];
  return [...new Set(all)].join(", ");
}

function testColumns() {
  const optional = (column) => tests.some((test) => column.value(test)) && column;
  const sizes = (key, name, value, cell = (test) => value(test) != null && size(value(test))) => ({
    key,
    name,
    numeric: true,
    value,
    cell,
  });
  const figure = (field, name) =>
    sizes(
      field,
      name,
      (test) => test[field],
      (test) => (test[field] == null ? quiet("not measured") : figureText(test, field)),
    );
  const change = (test) => test.changes?.peak && test.changes.peak.after - test.changes.peak.before;
  const compared = changes.some(({ live }) => live) ? "Host live" : "Host";
  const [hostPeak, ...otherPeaks] = memories.map((memory) => figure(memory.peak_field, peakTitle(memory)));
  return [
    { key: "name", name: "Test", value: (test) => test.nodeid, cell: (test) => testLink(test) },
    hostPeak,
    optional(sizes("expected", "Host expected", (test) => test.expected)),
    run.changes && sizes("before", `${compared} before`, (test) => test.changes?.peak?.before),
    run.changes &&
      sizes("change", `${compared} change`, change, (test) => change(test) != null && signedSize(change(test))),
    figure("retained", "Host retained"),
    ...otherPeaks.map(optional),
    { key: "outcome", name: "Outcome", value: (test) => test.outcome, cell: outcomeText },
    optional({ key: "findings", name: "Findings", value: (test) => remarks(test) || null, cell: remarks }),
    optional({ key: "worker", name: "Worker", value: (test) => test.worker, cell: (test) => test.worker }),
    { ...sizes("order", "Order", (test) => test.order + 1), cell: (test) => test.order + 1, ascending: true },
  ].filter(Boolean);
}

/** Tests without the figure come last in either direction. */
function sortedTests(column, ascending) {
  const compare = column.numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const rows = tests.map((test) => [column.value(test), test]);
  const known = rows
    .filter(([value]) => value != null)
    .sort(([a], [b]) => (ascending ? compare(a, b) : compare(b, a)));
  return [...known, ...rows.filter(([value]) => value == null)].map(([, test]) => test);
}

function filteredTests(sorted, filter, onlyFindings) {
  if (!filter.trim() && !onlyFindings) return sorted;
  function matching(separator) {
    const words = filter.toLowerCase().split(separator).filter(Boolean);
    return sorted.filter((test) => {
      test.searchable ??= [test.nodeid, `${test.sweep.name}[${test.label}]`, test.outcome, test.worker, remarks(test)]
        .join(" ")
        .toLowerCase();
      return (!onlyFindings || remarks(test)) && words.every((word) => test.searchable.includes(word));
    });
  }
  const whole = matching(/\s+/);
  // The terminal shortens an id by leaving pieces of it out.
  return whole.length ? whole : matching(/\.\.\.|::|[\s…[\](),-]+/);
}

/** On a phone most columns are out of view. The first one sticks to the left. */
function bringIntoView(heading) {
  const frame = heading.closest(".scroll");
  const [own, first] = [heading, heading.parentNode.firstChild].map((each) => each.getBoundingClientRect());
  const beyond = own.right - frame.getBoundingClientRect().right;
  if (heading.previousSibling) frame.scrollLeft += beyond > 0 ? beyond : Math.min(own.left - first.right, 0);
}

/** The controls only change the address, and `follow` shows what an address asks for. */
function startTestTable() {
  const columns = testColumns();
  const headers = columns.map((column) => header(column, el("button", { type: "button" }, column.name)));
  const show = pagedTable(byId("test-table"), "test", columns, headers, (number) => {
    shown.page = number > 1 ? String(number) : undefined;
    remember({ section: "tests", page: shown.page });
  });
  const usualSort = `-${rankedMemories(tests)[0].memory.peak_field}`;
  let [shown, sorted] = [{}, []];

  function follow({ sort = usualSort, filter = "", only, page }) {
    const column = columns.find(({ key }) => key === sort.replace(/^-/, ""));
    if (!column) return follow({ filter, only, page });
    if (sort === shown.sort && filter === shown.filter && only === shown.only && page === shown.page) return;
    if (sort !== shown.sort) sorted = sortedTests(column, sort === column.key);
    shown = { sort, filter, only, page };
    for (const each of headers) each.removeAttribute("aria-sort");
    headers[columns.indexOf(column)].setAttribute(
      "aria-sort",
      sort === column.key ? "ascending" : "descending",
    );
    if (byId("filter").value !== filter) byId("filter").value = filter;
    byId("only-findings").checked = only === "findings";
    show(filteredTests(sorted, filter, only === "findings"), parseInt(page) || 1);
    bringIntoView(headers[columns.indexOf(column)]);
  }

  function choose(choice) {
    remember({ section: "tests", page: null, ...choice });
    follow(address());
  }

  columns.forEach(({ key, numeric, ascending = !numeric }, index) => {
    const [first, second] = ascending ? [key, `-${key}`] : [`-${key}`, key];
    headers[index].addEventListener("click", () => choose({ sort: shown.sort === first ? second : first }));
  });
  byId("filter").addEventListener("input", ({ target }) => choose({ filter: target.value || null }));
  byId("only-findings").addEventListener("change", ({ target }) =>
    choose({ only: target.checked ? "findings" : null }),
  );
  return { follow };
}

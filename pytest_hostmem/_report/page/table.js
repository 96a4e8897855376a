// The table of tests: filtered, sorted, and drawn a page at a time.

const PAGE_LENGTH = 25;

const peakText = (test) => (test.lower_bound && test.peak != null ? "≥ " : "") + size(test.peak);
const outcomeText = (test) =>
  el("span", { class: ["failed", "error", "killed"].includes(test.outcome) ? "bad" : "" }, test.outcome);
const peakChange = (test) => (test.before == null ? null : test.peak - test.before);

function remarks(test) {
  const kinds = new Set(test.findings.map((finding) => finding.kind.replaceAll("_", " ")));
  return [...kinds, ...(test.unchecked ? ["budget not measured"] : [])].join(", ");
}

function tableColumns() {
  const anywhere = (valueOf) => run.tests.some((test) => valueOf(test));
  const sizes = (name, field, absent = quiet("not measured")) => ({
    name,
    numeric: true,
    value: (test) => test[field],
    cell: (test) => (test[field] == null ? absent.cloneNode(true) : size(test[field])),
  });
  const optional = (column) => anywhere(column.value) && column;
  return [
    { name: "Test", value: (test) => test.nodeid, cell: testLink },
    { ...sizes("Peak", "peak"), cell: peakText },
    optional(sizes("Expected", "expected", quiet())),
    run.hasBaseline && sizes("Before", "before", quiet()),
    run.hasBaseline && {
      name: "Change",
      numeric: true,
      value: peakChange,
      cell: (test) => test.before != null && signedSize(peakChange(test)),
    },
    sizes("Retained", "retained"),
    optional(sizes("Pinned", "pinned_peak")),
    optional(sizes("GPU", "gpu_peak")),
    optional(sizes("Children", "children_peak")),
    { name: "Outcome", value: (test) => test.outcome, cell: outcomeText },
    optional({ name: "Findings", value: (test) => remarks(test) || null, cell: remarks }),
    optional({ name: "Worker", value: (test) => test.worker, cell: (test) => test.worker }),
    {
      name: "Order",
      numeric: true,
      ascending: true,
      value: (test) => test.order,
      cell: (test) => test.order + 1,
    },
  ].filter(Boolean);
}

/** Tests without the figure come last in either direction. */
function sortedTests(column, ascending) {
  const compare = column.numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const rows = run.tests.map((test) => [column.value(test), test]);
  const known = rows
    .filter(([value]) => value != null)
    .sort(([a], [b]) => (ascending ? compare(a, b) : compare(b, a)));
  return [...known, ...rows.filter(([value]) => value == null)].map(([, test]) => test);
}

function startTable() {
  const table = byId("test-table");
  const columns = tableColumns();
  const cellClass = (column) => ({ class: column.numeric ? "number" : "" });
  let sorted = [];
  let page = 0;

  function show(newPage) {
    page = newPage;
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    const onlyFindings = byId("only-findings").checked;
    const matching = sorted.filter((test) => {
      if (onlyFindings && !remarks(test) && !test.group.findings.length) return false;
      test.searchable ??=
        `${test.nodeid} ${test.outcome} ${test.worker ?? ""} ${remarks(test)}`.toLowerCase();
      return words.every((word) => test.searchable.includes(word));
    });
    const first = page * PAGE_LENGTH;
    const rows = matching.slice(first, first + PAGE_LENGTH);
    fill(
      table.tBodies[0],
      rows.map((test) =>
        el(
          "tr",
          {},
          columns.map((column) => el("td", cellClass(column), column.cell(test))),
        ),
      ),
    );
    fill(
      byId("shown"),
      rows.length
        ? `${first + 1} to ${first + rows.length} of ${counted(matching.length, "test")}`
        : "No test matches.",
    );
    byId("previous-page").disabled = page === 0;
    byId("next-page").disabled = first + PAGE_LENGTH >= matching.length;
  }

  function sortBy(column, header) {
    const current = header.getAttribute("aria-sort");
    const ascending = current ? current === "descending" : (column.ascending ?? !column.numeric);
    for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sorted = sortedTests(column, ascending);
    show(0);
  }

  const headers = columns.map((column) => {
    const header = el(
      "th",
      { scope: "col", ...cellClass(column) },
      el("button", { type: "button" }, column.name),
    );
    header.addEventListener("click", () => sortBy(column, header));
    return header;
  });
  fill(table.tHead, el("tr", {}, headers));
  byId("filter").addEventListener("input", () => show(0));
  byId("only-findings").addEventListener("change", () => show(0));
  byId("previous-page").addEventListener("click", () => show(page - 1));
  byId("next-page").addEventListener("click", () => show(page + 1));
  sortBy(columns[1], headers[1]);
}

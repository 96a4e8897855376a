"""Records to verdicts, as data. Pure, so that a live run and `hostmem report` agree. `_report.wording` words them."""

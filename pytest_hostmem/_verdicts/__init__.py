"""Turns records into verdicts, which `_report.wording` then words. It is pure, so a live run and a saved one agree."""

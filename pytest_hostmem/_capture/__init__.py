"""Turns probe readings into records: windows, sampling, settling, tracing, holders."""

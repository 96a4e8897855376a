"""Finds the line that stored a value, closed a cycle, started a process or wrote a file."""

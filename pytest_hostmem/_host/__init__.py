"""Facts about this process and its machine, one source a file."""

"""From a meter to records in a journal. The plugin and `hostmem run` share it, so it knows nothing of pytest."""

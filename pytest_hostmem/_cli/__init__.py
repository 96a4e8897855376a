"""The `hostmem` command, one file a subcommand."""

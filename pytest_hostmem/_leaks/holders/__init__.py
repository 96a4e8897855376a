"""Who holds the memory that stayed."""

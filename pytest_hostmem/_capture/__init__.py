"""Opens, pauses, closes and settles windows. The only code with clocks and changing state."""

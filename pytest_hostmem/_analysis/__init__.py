"""From a capture to a record. Pure: no clock, and no state that outlives a call."""

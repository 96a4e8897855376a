"""The pytest layer: one plugin object that runs tests, and one that gathers and judges."""

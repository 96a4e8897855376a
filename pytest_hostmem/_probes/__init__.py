"""One source of figures each. Nothing here knows about tests."""

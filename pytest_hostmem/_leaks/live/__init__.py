"""Follows the births and deaths of blocks in the running process, and finds out who keeps those that pile up."""

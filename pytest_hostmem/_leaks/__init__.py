"""Decides leaks from the lifetimes of blocks. The folders in it gather the evidence, and the rest is pure."""

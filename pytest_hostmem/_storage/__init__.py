"""Saved runs and journals."""

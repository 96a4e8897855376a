"""Pinned and GPU memory."""

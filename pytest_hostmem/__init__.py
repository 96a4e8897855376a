"""Host, pinned and GPU memory around every test."""

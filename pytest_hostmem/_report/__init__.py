"""A run as text, Markdown or HTML."""

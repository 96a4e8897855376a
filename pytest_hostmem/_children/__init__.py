"""Has the descendants of this process record themselves, and reads what they leave."""

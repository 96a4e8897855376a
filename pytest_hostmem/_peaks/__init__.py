"""From stacks to lines and categories, and from the log of a window to its peak."""

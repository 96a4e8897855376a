"""From a stack to the line that the user wrote, and from there to a category."""

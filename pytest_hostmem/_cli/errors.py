"""What a command raises to end with one line and exit code 2."""


class WrongCall(Exception):
    """The message is one line."""

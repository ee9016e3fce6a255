"""The two ways in which a run ends early."""


class Stopped(Exception):
    """The user, or the system, asked for the run to end. The message, if there is one, says which."""


class Failed(Exception):
    """The run cannot go on. The message is for the user."""

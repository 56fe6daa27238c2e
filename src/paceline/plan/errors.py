"""The one way in which planning refuses."""


class PlanError(ValueError):
    """The message is one line, for the user, and says what would be valid."""

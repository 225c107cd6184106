"""The errors that autopar raises for users."""


class AutoparError(RuntimeError):
    """Base of every error that autopar raises for a user."""


class OptionError(AutoparError, ValueError):
    """An argument or option is not valid."""


class CaptureError(AutoparError):
    """The model does something that a graph cannot reproduce."""


class PlanError(AutoparError):
    """No plan meets the options."""


class RankError(AutoparError):
    """The ranks disagree, or another rank failed."""

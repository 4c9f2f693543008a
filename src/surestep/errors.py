"""The errors that surestep raises."""


class SurestepError(Exception):
    """Base of every error that surestep raises itself."""


class NonFiniteError(SurestepError):
    """A model's output holds NaN or infinity."""


def one_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__

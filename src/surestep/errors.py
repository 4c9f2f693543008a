"""The errors that surestep raises."""


class SurestepError(Exception):
    """Base of every error that surestep raises itself."""


class NonFiniteError(SurestepError):
    """A model's output holds NaN or infinity."""

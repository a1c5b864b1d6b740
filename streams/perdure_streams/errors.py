"""Errors of storage. Each message names the cause and the fix."""


class PerdureError(Exception):
    """The base of every error that perdure raises."""


class ConfigError(PerdureError):
    """A setting, a declaration or the server is not as perdure needs it."""


class MustRestart(ConfigError):
    """The app's data has changed in a way that this process can never go on with."""


class Unavailable(PerdureError):
    """The server cannot be reached."""


class HistoryUnavailable(Unavailable):
    """The history store cannot be reached. What is in Redis can."""


class HistoryRefused(HistoryUnavailable):
    """The history store's server answers, and has no such database or will not let this user in."""


class InvalidArguments(PerdureError, TypeError):
    """A call's arguments do not fit the function's signature or annotations."""


class Unstorable(PerdureError, TypeError):
    """A value would not come back equal and of the same type, so it was not written."""


class LimitExceeded(PerdureError, ValueError):
    """Something is larger than a stated limit, or the server's memory is full."""


class Unreadable(PerdureError):
    """Stored data is damaged, or does not fit the type that the code now expects."""


class HistoryTrimmed(PerdureError):
    """A cursor points into history that has been removed."""


class RemoteError(PerdureError):
    """Stands in for a stored exception whose class this process does not have."""

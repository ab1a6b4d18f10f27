"""Errors that a user can act on. Each names the place, the problem and the remedy.

No message may hold a subject ID or a cell value other than a code or a unit.
"""


class EhrpipeError(Exception):
    """Printed without a traceback; the process ends with `exit_code`."""

    exit_code = 1


class UsageError(EhrpipeError):
    """The command, the config or the mapping is wrong."""

    exit_code = 2


class DataError(EhrpipeError):
    """The data failed validation. Trying again will not help."""

    exit_code = 3


class DamagedOutputError(EhrpipeError):
    """A stored output no longer matches its manifest."""

    exit_code = 4

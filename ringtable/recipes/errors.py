"""The error for input that the user can put right."""

import ringtable as rt


class InputError(rt.Error, ValueError):
    """A file or option cannot be used. The message gives the place, the cause and the remedy."""

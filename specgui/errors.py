"""Errors that are meant for the user: each names a cause and a way out."""


class SpecguiError(Exception):
    """Something that the user can put right. Show the message, not a traceback."""


class InputError(SpecguiError):
    """The messages or settings of one request are at fault."""


class NotReadyError(SpecguiError):
    """No model can take the request just now."""

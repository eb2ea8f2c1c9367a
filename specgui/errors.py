"""Errors that are meant for the user: each names a cause and a way out."""

import sys


class SpecguiError(Exception):
    """Something that the user can put right. Show the message, not a traceback."""


class InputError(SpecguiError):
    """The messages or settings of one request are at fault."""


class ContextError(InputError):
    """The prompt leaves no room for a reply. The wording is OpenAI's, by which clients recognise this."""


class CancelledError(SpecguiError):
    """Raised by a `Report`, to stop the slow work that called it. Whoever catches other errors lets this pass."""


class NotReadyError(SpecguiError):
    """No model can take the request just now."""


class BusyError(NotReadyError):
    """The queue is full, or the caller has had their share. Trying later will do."""


class OverLimitError(InputError):
    """The request is sound, but asks for more than this caller may have."""


class TooLargeError(InputError):
    """A request's body or an upload is past its limit."""


class ForbiddenError(InputError):
    """Only the owner may do this."""


def how_to_install(package: str) -> str:
    """It names the interpreter, since scripts/run keeps an environment that the shell's pip does not know."""
    return f'Run: "{sys.executable}" -m pip install {package}'

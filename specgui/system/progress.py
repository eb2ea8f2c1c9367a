"""How slow work, such as loading, tells whoever waits for it."""

from collections.abc import Callable

# What is being done, and how much of it is done (0 to 1) if that is known. It may raise CancelledError.
Report = Callable[[str, float | None], None]
READING_WEIGHTS, MEASURING = "Reading weights", "Measuring this machine"


def report_nothing(activity: str, fraction: float | None) -> None:
    """The `Report` for callers that do not watch."""

"""The context to offer for files that the loaded one cannot hold."""

from specgui.runtime.sizing import STEP

FOR_LATER_TURNS = 2048  # tokens


def context_to_offer(needed: int, loaded: int, longest: int) -> int:
    """0 if there is none."""
    return min(longest, -(-(needed + FOR_LATER_TURNS) // STEP) * STEP) if loaded < needed <= longest else 0

"""`specgui models`: list, find, download and remove models."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from specgui.cli.flags import read_flags
from specgui.cli.terminal import ProgressLine
from specgui.errors import SpecguiError
from specgui.settings import ModelOptions, ServerOptions

if TYPE_CHECKING:
    from specgui.serving.library import Entry, Library
    from specgui.serving.offers import Offer

FITS = {True: "yes", False: "no", None: "?"}


def run(arguments: argparse.Namespace) -> None:
    try:
        if arguments.action == "pull":
            _pull(arguments.name)
        elif arguments.action == "remove":
            _remove(_library(arguments), arguments.name, arguments.yes)
        elif arguments.action == "search":
            _search(_library(arguments), " ".join(arguments.words))
        elif arguments.action == "quants":
            _print_offers("Quant", _library(arguments).quants(arguments.name))
        else:
            _list(_library(arguments))
    except SpecguiError as error:  # it may quote the names of a repository's files
        raise SpecguiError(_printable(str(error))) from error


def _library(arguments: argparse.Namespace) -> "Library":
    from specgui.serving.host import ModelHost, Status
    from specgui.serving.library import Library

    host = ModelHost(read_flags(arguments, ModelOptions))
    host.status = Status(loading=False)
    return Library(host, read_flags(arguments, ServerOptions).models_dir)


def _list(library: "Library") -> None:
    def row(entry: "Entry") -> list[str]:
        fits = FITS[library.fits(entry)] if entry.needed else ""
        note = entry.fault or ("a draft head" if entry.head_folder else "")
        return [entry.name, entry.format, _amount(entry.size), _amount(entry.copies), fits, note]

    if library.folder and not library.folder.is_dir():
        raise SpecguiError(f"{library.folder} is not a folder. Check --models-dir.")
    if entries := [*library.entries(), *library.others()]:
        _print_table([["On disk", "Format", "Size", "Our copies", "Fits", ""], *map(row, entries)])
    else:
        print("No models are on disk.")
    print()
    _print_offers("Recommended", library.recommended())
    print("\n`specgui models pull NAME` downloads one, and `specgui models search WORDS` finds others.")


def _search(library: "Library", words: str) -> None:
    if not (offers := library.search(words)):
        print("No model for text generation has that in its name. Try fewer words.")
        return
    _print_offers("Model", offers)
    if any(offer.has_quants for offer in offers):
        print("\n`specgui models quants NAME` lists the sizes that a GGUF repository has.")


def _pull(name: str) -> None:
    from specgui.model import hub

    line = ProgressLine()

    def report(activity: str, fraction: float | None) -> None:
        line(_printable(activity), fraction)

    try:
        found = hub.find_model(name, report)
        hub.fetch_weights(name, found, report)
    finally:
        line.clear()
    if not found.is_whole:  # only a folder of the user's own can still lack them
        raise SpecguiError(f"{name} is a folder here that lacks a model's weights. Name a Hugging Face id.")
    print(_printable(f"{name} ({_amount(sum(path.stat().st_size for path in found.paths))}) is in {found.folder}"))


def _remove(library: "Library", name: str, is_sure: bool) -> None:
    is_download, size = library.is_downloaded(name), library.freed_by(name)
    if not (is_download or size):
        print(_printable(f"Nothing to remove: the files of {name} are your own, and specgui has no copy of them."))
        return
    what = f"{name} and any quantized copies" if is_download else f"the quantized copies of {name}, but not its files"
    if not is_sure:
        if not (sys.stdin and sys.stdin.isatty()):
            raise SpecguiError(f"There is no terminal to ask on. Add --yes to delete {what}.")
        print(_printable(f"Delete {what} ({_amount(size) or '0 kB'})? [y/N] "), end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise SpecguiError("Nothing was deleted.")
    print(_printable(f"Deleted {what}. That freed {_amount(library.remove(name)) or '0 kB'}."))


def _print_offers(title: str, offers: Sequence["Offer"]) -> None:
    def row(offer: "Offer") -> list[str]:
        notes = ["on disk"] * offer.is_here + ["GGUF"] * offer.has_quants + [offer.about]
        return [offer.name, _amount(offer.size), FITS[offer.fits], "; ".join(notes)]

    _print_table([[title, "Download", "Fits", ""], *map(row, offers)])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(_printable("  ".join(map(str.ljust, row, widths))).rstrip())


def _amount(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{-(-size // 1000)} kB" if size else ""


def _printable(text: str) -> str:
    """A terminal would obey the control characters in a name that a stranger chose."""
    return "".join(character if character.isprintable() else "?" for character in text)

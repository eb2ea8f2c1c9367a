"""What the files beside a tokenizer's own add to it, read as transformers reads them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specgui.errors import SpecguiError
from specgui.system.files import read_json_object

# A turn's delimiters, which some files list as ordinary words. Typed in a message, they would forge a turn.
MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
HIGHEST_ID = 1 << 22  # sixteen times the largest vocabulary in use


class Added(NamedTuple):
    """A token that is found whole, before the text around it is encoded."""

    name: str
    is_special: bool
    strips_before: bool = False  # whether it takes up the white space on that side
    strips_after: bool = False


@dataclass(frozen=True)
class Additions:
    tokens: Mapping[int, Added] = field(default_factory=dict)
    special_names: frozenset[str] = frozenset()  # these are special, if the vocabulary has them
    white_space: str | None = None  # what the tokens strip; None is all of Unicode's
    # Where SentencePiece's opening space goes. By default, before every stretch of text.
    space_at_start: bool = True
    space_after_tokens: bool = True
    space_before_space: bool = True
    adds_bos: bool = True
    bos_name: str = ""


def read_additions(folder: Path) -> Additions:
    config = read_json_object(folder / "tokenizer_config.json")
    listed = read_json_object(folder / "added_tokens.json")
    if not config and not listed:
        return Additions()
    # The older files count only where the newer key is absent.
    is_old = not config.get("added_tokens_decoder")
    if is_old:
        config |= read_json_object(folder / "special_tokens_map.json")
    named = _named_specials(config)
    try:
        entries = (
            {index: named.get(name, {}) | {"content": name} for name, index in listed.items()}
            if is_old
            else config["added_tokens_decoder"]
        )
        tokens = dict(_read_entry(index, entry, named) for index, entry in entries.items())
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        file = folder / ("added_tokens.json" if is_old else "tokenizer_config.json")
        raise SpecguiError(f"The added tokens in {file} are damaged ({error}). Download it again.") from error
    adds_space = config.get("add_prefix_space") is not False
    return Additions(
        tokens,
        frozenset(named),
        space_at_start=adds_space,
        space_after_tokens=adds_space and config.get("legacy") is True,
        space_before_space=False,
        adds_bos=config.get("add_bos_token") is not False,
        bos_name=_as_entry(config.get("bos_token")).get("content", ""),
    )


def _read_entry(index: Any, entry: dict[str, Any], named: Mapping[str, Any]) -> tuple[int, Added]:
    name = entry["content"]
    if not name.encode() or not 0 <= int(index) <= HIGHEST_ID:
        raise ValueError(f"token {index} is empty, or its id is out of range")
    # A padding token often lies past the model's last row, where only a special token may.
    looks_special = MARKER.fullmatch(name) or name.lower() in ("<pad>", "[pad]")
    is_special = bool(entry.get("special") or name in named or looks_special)
    return int(index), Added(name, is_special, bool(entry.get("lstrip")), bool(entry.get("rstrip")))


def _named_specials(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """eos_token and its like, and the lists of further ones."""
    values = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(further := config.get(key), list | dict):
            values += further.values() if isinstance(further, dict) else further
    return {entry["content"]: entry for entry in map(_as_entry, values) if entry}


def _as_entry(value: Any) -> dict[str, Any]:
    """A token is given by its text, or as an object. Empty for anything else."""
    entry = value if isinstance(value, dict) else {"content": value}
    return entry if isinstance(entry.get("content"), str) else {}

"""Reads presets and config files. Values stay as they were typed, since only the schema knows their types."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from specgui.errors import SpecguiError
from specgui.shapes import JSON_SETTINGS
from specgui.system.files import read_text

LARGEST_YAML = 256 << 10
NULLS = ("", "~", "null", "Null", "NULL")
JSON_SCALAR = re.compile(r"[Tt]rue|TRUE|[Ff]alse|FALSE|null|-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+][0-9]+)?)?")
PLAIN_TAGS = [("!!", name) for name in ("str", "int", "float", "bool", "null", "seq", "map")]
QUOTE_IT = "If that is part of the value, put the value in quotes."


def read_yaml_mapping(path: Path, required: Container[str] = ()) -> dict[str, Any]:
    """Keys are folded, so that `Top-P` and `top p` both mean `top_p`. One with no value has None.

    A `required` key may be absent, but its value may not have been lost to a comment.
    """
    text = re.sub(r"(?m)^([\w -]+:)\xa0", r"\1 ", read_text(path, LARGEST_YAML))  # as pasted from a web page
    try:
        _refuse_markup(text, path.name)
        root = yaml.compose(text, yaml.BaseLoader)
        if not isinstance(root, yaml.MappingNode):
            fault = "is not a list of settings" if root and root.value else "is empty"
            raise SpecguiError(f"{path.name} {fault}. It should have lines such as `name: value`.")
        values: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value).strip().lower().replace("-", "_").replace(" ", "_")
            if name in values:
                raise SpecguiError(f"{path.name} sets {name} more than once. Keep one.")
            for scalar in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if _is_lost_to_comment(scalar, text, is_needed=name in required or scalar is not node):
                    raise SpecguiError(
                        f"{path.name}, line {scalar.start_mark.line + 1}: {name} has no value, "
                        f"because # starts a comment. {QUOTE_IT}"
                    )
            values[name] = None if _is_plain(node) and node.value in NULLS else _content(node, name in JSON_SETTINGS)
        return values
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise SpecguiError(
            f"{path.name} is not valid YAML{place}: {getattr(error, 'problem', error)}. Mend it."
        ) from error


def _refuse_markup(text: str, name: str) -> None:
    """YAML would take these off the front of a value. An alias can also stand for far more than the file holds."""
    meanings = {yaml.AliasToken: "* starts an alias", yaml.AnchorToken: "& names an alias", yaml.TagToken: "! is a tag"}
    for token in yaml.scan(text):
        if type(token) in meanings and vars(token)["value"] not in PLAIN_TAGS:
            raise SpecguiError(
                f"{name}, line {token.start_mark.line + 1}: in YAML, {meanings[type(token)]}, "
                f"which cannot be used here. {QUOTE_IT}"
            )


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _is_lost_to_comment(node: yaml.Node, text: str, is_needed: bool) -> bool:
    """`seed: # any` is a remark on a value that was left out. `stop: ###` is a value that was not quoted."""
    if not _is_plain(node) or node.value:
        return False
    comment = re.compile(r"[ \t]*#" if is_needed else r"[ \t]*#(?! +\S)")
    return bool(comment.match(text, node.end_mark.index))


def _content(node: yaml.Node, is_json: bool) -> Any:
    """Inside JSON no schema gives the types. So what YAML and JSON agree is no text is none, and `no` stays a word."""
    if isinstance(node, yaml.SequenceNode):
        return [_content(entry, is_json) for entry in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _content(value, is_json) for key, value in node.value}
    is_typed = is_json and _is_plain(node) and JSON_SCALAR.fullmatch(node.value)
    return json.loads(node.value.lower()) if is_typed else node.value

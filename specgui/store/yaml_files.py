"""Reads presets and config files."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.files import read_text


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    """A preset or config file. Keys are folded, so that `Top-P` and `top p` both mean `top_p`."""
    import yaml

    text = re.sub(r"(?m)^([\w -]+:)\xa0", r"\1 ", read_text(path, 256 << 10))  # as pasted from a web page
    try:
        # An alias can stand for a structure far larger than the file.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise SpecguiError(f"{path.name} uses a YAML alias (*name). Write the value out.")
        content, node = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise SpecguiError(
            f"{path.name} is not valid YAML{place}: {getattr(error, 'problem', error)}. Mend it."
        ) from error
    if not (node and isinstance(content, dict)):
        fault = "is empty" if content is None else "is not a list of settings"
        raise SpecguiError(f"{path.name} {fault}. It should have lines such as `name: value`.")

    def folded(key: object) -> str:
        return str(key).strip().lower().replace("-", "_").replace(" ", "_")

    key, count = max(
        Counter(folded(key.value) for key, _ in node.value).items(), key=lambda item: item[1], default=("", 0)
    )
    if count > 1:
        raise SpecguiError(f"{path.name} sets {key} more than once. Keep one.")
    return {folded(key): value for key, value in content.items()}

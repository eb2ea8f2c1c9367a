"""The load options last chosen for each model, on the page or through the API."""

import json
import logging
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.settings import ModelOptions
from specgui.system.files import is_version, read_json_object, replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Options that make sense only for the model that they were given with.
OWN_OPTIONS = {"lora", "chat_format", "tokenizer", "experts_per_token", "trained_context", "rope_scale", "rope_alpha"}
OWN_OPTIONS |= {"mmproj"}
REMEMBERED = (
    *("draft", "quantize", "draft_quantize", "context", "cache_dtype", "backend", "chat_format", "lora"),
    *("tokenizer", "mmproj", "experts_per_token", "rope_scale", "rope_alpha", "trained_context"),
)


class RememberedOptions:
    """A file that cannot be read is left as it is, and nothing is remembered until it is mended."""

    def __init__(self, data_folder: Path) -> None:
        self._path = data_folder / "model-options.json"

    def get(self, model: str) -> dict[str, Any]:
        try:
            options = self._read().get(model, {})
            ModelOptions.parse(options)
            return options
        except SpecguiError as error:
            log.warning("The remembered load options are not used. %s", error)
            return {}

    def set(self, model: str, options: ModelOptions) -> None:
        try:
            with replacing(self._path) as partial:  # read under its lock, since another server may write too
                models = self._read() | {model: options.model_dump(mode="json", include=set(REMEMBERED))}
                partial.write_text(json.dumps({"version": FORMAT_VERSION, "models": models}, indent=1), "utf-8")
        except (OSError, SpecguiError) as error:
            log.warning("The load options were not remembered: %s", error)

    def _read(self) -> dict[str, dict[str, Any]]:
        content = read_json_object(self._path) or {"version": FORMAT_VERSION, "models": {}}
        if not is_version(content.get("version"), FORMAT_VERSION):
            raise SpecguiError(f"{self._path} is from a newer specgui. Upgrade to read it.")
        models = content.get("models")
        if not isinstance(models, dict) or not all(isinstance(options, dict) for options in models.values()):
            raise SpecguiError(f"{self._path} is damaged. Mend it or delete it.")
        return models

"""The sampling settings that a model's makers recommend: in generation_config.json, or in a GGUF's header."""

from typing import Any

from specgui.errors import InputError
from specgui.model.formats.stored import Stored
from specgui.settings import Settings
from specgui.system.files import read_json_object

# Their names for our settings. A length is left out: it would cut replies that nobody asked to have cut.
HUGGING_FACE_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "typical_p": "typical",
    "stop_strings": "stop",
}
GGUF_NAMES = {
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "penalty_range",
}


def read_defaults(stored: Stored) -> tuple[Settings, list[str]]:
    """The settings, with only the model's own `given`; and a notice for each that cannot be used."""
    values = _from_gguf(stored.gguf.metadata) if stored.format == "GGUF" else _from_hugging_face(stored)
    if values.get("top_k") == -1:  # another word for no limit
        values["top_k"] = 0
    defaults, notices = Settings(), []
    for name, value in values.items():
        try:
            defaults = defaults.changed(**{name: value})
        except InputError as error:
            notices.append(f"One of the model's own defaults is not used. {error}")
    return defaults, notices


def _from_hugging_face(stored: Stored) -> dict[str, Any]:
    raw = read_json_object(stored.folder / "generation_config.json")
    values = {ours: raw[theirs] for theirs, ours in HUGGING_FACE_NAMES.items() if raw.get(theirs) is not None}
    if raw.get("do_sample") is False:
        values["temperature"] = 0
    return values


def _from_gguf(metadata: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for theirs, ours in GGUF_NAMES.items():
        if (value := metadata.get(f"general.sampling.{theirs}")) is not None:
            values[ours] = round(value, 6) if isinstance(value, float) else value  # it was stored in 32 bits
    if "mirostat" in values:  # a version, or 0
        values["mirostat"] = bool(values["mirostat"])
    if (last := values.pop("penalty_range", -1)) == 0:  # there, 0 turns the penalty off and -1 is everything
        values.pop("repetition_penalty", None)
    elif last != -1 and values.get("repetition_penalty", 1) != 1:
        values |= {"penalty_range": last, "repetition_decay": 0}
    return values

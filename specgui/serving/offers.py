"""Models that could be downloaded, put in plain words. Nothing that the hub says is passed on unchecked."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from specgui.errors import InputError, SpecguiError
from specgui.model import hub, hub_cache, hub_process
from specgui.model.families.registry import FAMILIES
from specgui.model.formats import blocks, stored
from specgui.model.formats.quantized.registry import SCHEMES

MOST_FOUND, LONGEST_SEARCH = 20, 200
FLOAT_BITS = {"F32": 32, "FP32": 32, "F16": 16, "FP16": 16, "BF16": 16}
# By the digit in a quant's name: what it is like, and the bits that a weight takes once loaded, with its scales.
LEVELS = {
    4: ("small, and a little less exact", 5.3),
    5: ("close to the original", 7.0),
    6: ("very close to the original", 7.0),
    8: ("as good as the original", 8.5),
}
WIDENED_BITS = 8.5
SCALE_BITS = 0.6  # roughly what a file has for each weight beyond that digit

# Whether so many weights fit, at so many bits each. With no bits, they are floats, which the back end may quantize.
Fits = Callable[[float, float | None], bool]


@dataclass(frozen=True)
class Offer:
    name: str  # as --model takes it
    about: str
    size: int  # of the download; 0 if that is not known
    fits: bool | None
    is_here: bool
    has_quants: bool = False  # whether it is a GGUF repository


def search(words: str, here: Collection[str], fits: Fits) -> list[Offer]:
    """`here` has the names of the models on disk."""
    if not 0 < len(words := " ".join(words.split())) <= LONGEST_SEARCH:
        raise InputError(f"Give a few words of the model's name, such as qwen3 gguf: 1 to {LONGEST_SEARCH} characters.")
    repos = {name.partition(":")[0] for name in here}
    listed = (model for model in hub_process.search(words, MOST_FOUND) if _is_repo(model["id"]))
    return [_found(model, model["id"] in repos, fits) for model in listed]


def quants(name: str, fits: Fits) -> list[Offer]:
    hub_name = hub.HubName.parse(name, "a repository's address")
    stem = f"{hub_name.repo}@{hub_name.revision}" if hub_name.revision else hub_name.repo
    sizes, folder = hub_process.file_sizes(hub_name.repo, hub_name.revision), hub_name.cached()
    models = {
        label: parts
        for label, parts in hub_cache.quants_among(sizes).items()
        if _is_name(f"{stem}:{label}") and all(part in sizes for part in parts) and not _is_calibration(parts[0])
    }
    if not models:
        raise SpecguiError(f"{stem} has no GGUF models. Use it as it is, or search for its name with the word gguf.")
    usual, offers = next((quant for quant in stored.USUAL_QUANTS if quant in models), None), []
    for label, parts in models.items():
        size = sum(_count(sizes[part]) for part in parts)
        about, will_fit = _judged(stored.quant_of(parts[0]), size, fits)
        is_here = folder is not None and all((folder / part).is_file() for part in parts)
        about = f"the usual choice: {about}" if label == usual else about
        offers.append(Offer(f"{stem}:{label}", about, size, will_fit, is_here))
    return sorted(offers, key=lambda offer: offer.size)


def _found(model: dict[str, Any], is_here: bool, fits: Fits) -> Offer:
    config, header, counts = (_mapping(model[key]) for key in ("config", "gguf", "weights"))
    has_quants = bool(header) or (isinstance(model["tags"], list) and "gguf" in model["tags"])
    downloads = _count(model["downloads"])
    notes = [f"{downloads:,} download{'s' * (downloads != 1)} in the last month"]
    notes += ["gated, so it needs HF_TOKEN"] * bool(model["gated"])
    if obstacle := _obstacle(config, header, has_quants):
        notes.append(obstacle)
    is_plain = counts.keys() <= FLOAT_BITS.keys()
    size = sum(_count(count) * FLOAT_BITS[kind] // 8 for kind, count in counts.items()) if is_plain else 0
    will_fit = fits(sum(map(_count, counts.values())), None) if size and not obstacle else None
    return Offer(model["id"], "; ".join(notes), size, will_fit, is_here, has_quants)


def _obstacle(config: dict[str, Any], header: dict[str, Any], has_quants: bool) -> str | None:
    settings = _mapping(config.get("quantization_config"))
    # MLX names no method, and the hub does not pass on the variant.
    if (method := settings.get("quant_method")) and not has_quants and str(method).lower() not in (*SCHEMES, "mxfp4"):
        return "quantized in a way that cannot be read"
    if family := header.get("architecture"):
        known = [each.gguf_architecture for each in FAMILIES]
    else:
        family = config.get("model_type")
        known = [kind for each in FAMILIES for kind in (each.model_type, each.multimodal_type)]
    if not isinstance(family, str) or family.lower() in known:
        return None
    named = f" ({family})" if re.fullmatch(r"[A-Za-z0-9_.-]{1,40}", family) else ""
    return f"its family{named} is not built in"


def _judged(quant: str, size: int, fits: Fits) -> tuple[str, bool | None]:
    """From its name and size alone, since the header is in the file."""
    kind = quant.removeprefix("UD-")
    if kind in FLOAT_BITS:
        return "not quantized", fits(8 * size / FLOAT_BITS[kind], None)
    if not (match := re.fullmatch(r"(?:[IT]?Q|(?:MX|NV)FP)(\d)\w*", kind)):
        return "its name does not give its type", None
    if not _is_readable(kind):
        return "a type that cannot be read", None
    digit = int(match[1])
    weights = 8 * size / (digit + SCALE_BITS)
    if digit in LEVELS and kind.startswith(tuple(blocks.PACKINGS)):
        return LEVELS[digit][0], fits(weights, LEVELS[digit][1])
    return "a small download, but widened to 8 bits in memory", fits(weights, WIDENED_BITS)


def _is_readable(kind: str) -> bool:
    """A file's type is that of its tensors, or a mix that is named after one, as Q4_K_M is."""
    from gguf import GGMLQuantizationType

    mixes = {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
    kind = mixes.get(kind) or re.sub(r"(?<=_K)_(S|M|L|X+L)$|_MOE$", "", kind)
    kind = "Q8_0" if kind == "Q8_K" else kind  # no file holds that type: Unsloth's Q8_K_XL is Q8_0 and floats
    return kind in GGMLQuantizationType.__members__ and blocks.is_readable(kind)


def _is_calibration(file: str) -> bool:
    """An importance matrix is kept as GGUF too, beside the quants that were made with it."""
    return "imatrix" in file.lower() and stored.quant_of(file) == file


def _is_repo(name: object) -> bool:
    return isinstance(name, str) and _is_name(name) and hub.HubName.parse(name).repo == name


def _is_name(name: str) -> bool:
    try:
        hub.HubName.parse(name)
    except SpecguiError:
        return False
    return True


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 60 else 0

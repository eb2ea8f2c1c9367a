"""Whether a model sees, and with what."""

import importlib
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from specgui.backends.factory import BackendFactory
from specgui.errors import CancelledError, SpecguiError, how_to_install
from specgui.model import hub
from specgui.model.formats import stored
from specgui.runtime.files import Files
from specgui.system.progress import Report
from specgui.text.picture_format import PictureFormat
from specgui.vision import finding
from specgui.vision.base import VisionFamily
from specgui.vision.encoder import PictureEncoder
from specgui.vision.weights import TowerWeights

OLDEST_TRANSFORMERS = 5, 27  # as in the `vision` extra
INSTALLER = "SPECGUI_INSTALLER"  # scripts/launch.py names itself in this variable


@dataclass(frozen=True)
class Sight:
    encoder: PictureEncoder
    format: PictureFormat
    row_id: int  # that transformers has for a picture's rows


def find_sight(files: Files, projector: str, factory: BackendFactory, report: Report) -> Sight | None:
    """None for a model that reads only text. It raises for one that could see, and cannot here."""
    if projector == "none" or not (found := _tower(files, projector, report)):
        return None
    (family, weights), specials = found, files.tokenizer.specials
    if not factory.takes_pictures:
        raise SpecguiError("The transformers back end takes no pictures. Leave --backend out.")
    if family.marker not in specials:
        raise SpecguiError(f"The tokenizer lacks {family.marker}, so the model cannot see. Use the model's own.")
    _require_transformers(report)
    encoder, marker = PictureEncoder(family, weights, *factory.tower_place()), specials[family.marker]
    framed = family.framed.format(family.marker)
    spelling = PictureFormat(family.marker, marker, framed, bool(family.row_name), encoder.layout)
    return Sight(encoder, spelling, specials.get(family.row_name, marker))


def _tower(files: Files, wanted: str, report: Report) -> tuple[VisionFamily, TowerWeights] | None:
    model = files.stored
    family = finding.family_for(model.gguf.architecture) if model.format == "GGUF" else None
    if wanted != "auto":
        if not family:
            raise SpecguiError("--mmproj is for a GGUF file of SmolVLM, Gemma 3 or 4, or Qwen 3.5. Leave it out.")
        return finding.projector_at(hub.find_projector(wanted, model.names[0], report), family, files.config)
    if not family or family.marker not in files.tokenizer.specials:
        return finding.own_tower(model, files.config)
    faults = []
    for name in stored.likeliest_first(model.projectors, model.names[0]):
        try:
            hub.fetch_weights(files.name, stored.Stored(model.folder, "GGUF", (name,)), report)
            return finding.projector_at(model.folder / name, family, files.config)
        except CancelledError:
            raise
        except SpecguiError as error:
            faults.append(error)
            if not (model.folder / name).is_file():  # the next would fail to download too
                break
    if faults:
        raise faults[0]
    return None


def _require_transformers(report: Report) -> None:
    if not _has_transformers() and (installer := os.environ.get(INSTALLER)):
        report("Installing what pictures need", None)
        subprocess.run([sys.executable, installer, "install", "vision"], check=False, stdin=subprocess.DEVNULL)
        importlib.invalidate_caches()
    if not _has_transformers():
        wanted = '"transformers>={}.{},<6"'.format(*OLDEST_TRANSFORMERS)
        raise SpecguiError(f"Pictures need the vision extra. {how_to_install(wanted)}")


def _has_transformers() -> bool:
    try:
        return tuple(map(int, version("transformers").split(".")[:2])) >= OLDEST_TRANSFORMERS
    except PackageNotFoundError:
        return False

"""Opens the best kernels that this CPU runs: those that came with the package, or else ones built on first use."""

import ctypes
import hashlib
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_float, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from specgui.backends.cpu import compiler
from specgui.backends.cpu.compiler import PATHS, PROBE, KernelsUnavailableError
from specgui.errors import SpecguiError
from specgui.system.files import cache_folder, replacing

log = logging.getLogger(__name__)

SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "sg_pool_open": (c_void_p, [c_int]),
    "sg_pool_close": (None, [c_void_p]),
    "sg_pack": (None, [c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p]),
    "sg_repack": (None, [c_void_p, c_void_p, c_int, c_int, c_int, c_float, c_void_p]),
    "sg_forward": (c_int, [c_void_p] * 3),
    "sg_draft_step": (c_int, [c_void_p] * 5 + [c_int]),
    "sg_note_target": (None, [c_void_p, c_int, c_void_p]),
    "sg_gumbel": (c_float, [c_uint64, c_int, c_int]),
    "sg_self_check": (c_uint64, []),
}


def open_library(path: str) -> ctypes.CDLL:
    library = _built(path)
    for name, (result, arguments) in SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def library_file(path: str) -> Path:
    sources, name = compiler.sources_digest(), compiler.library_name(path)
    if (shipped := compiler.SHIPPED / sources / name).is_file() and not os.environ.get("SPECGUI_CFLAGS"):
        return shipped
    digest = hashlib.sha256(repr((sources, compiler.library_flags())).encode())
    # A folder for each, since `replacing` locks the folder.
    return cache_folder() / "kernels" / f"{path}-{digest.hexdigest()[:16]}" / name


def _built(path: str) -> ctypes.CDLL:
    file, extra = library_file(path), compiler.library_flags()
    try:
        if not file.is_file():
            with replacing(file) as partial:
                if not file.is_file():  # or else whoever held the lock has just built it
                    compiler.compile_path(path, partial, extra)
        return ctypes.CDLL(str(file))
    except OSError:  # the cache is read-only, full, damaged or mounted noexec
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compiler.compile_path(path, Path(folder, file.name), extra)
            try:
                return ctypes.CDLL(str(Path(folder, file.name)))
            except OSError as error:
                raise KernelsUnavailableError(f"The kernels do not load ({error}). Try another CC.") from error


def runnable_paths() -> list[str]:
    runs = _built(PROBE).sg_cpu_runs
    runs.argtypes = [c_char_p]
    return [path for path in PATHS if runs(path.encode())]


def is_built(wanted: str) -> bool:
    """Whether `choose_library` should need no compiler."""
    try:
        if not all(library_file(path).is_file() for path in (PROBE, "portable")):
            return False
        return library_file(runnable_paths()[0] if wanted == "auto" else wanted).is_file()
    except (OSError, KernelsUnavailableError):
        return False


def choose_library(wanted: str = "auto") -> tuple[str, ctypes.CDLL]:
    paths = runnable_paths()
    if wanted not in ("auto", *paths):
        raise SpecguiError(f"This CPU cannot run the {wanted} kernels. Choose from: {', '.join(paths)}.")
    candidates = [path for path in paths[:-1] if wanted in ("auto", path)]
    with ThreadPoolExecutor() as builders:  # a first start waits for both
        opened = {path: builders.submit(open_library, path) for path in ("portable", *candidates[:1])}
    portable = opened["portable"].result()
    for path in candidates:
        try:
            library = opened[path].result() if path in opened else open_library(path)
            if library.sg_self_check() == portable.sg_self_check() != 0:
                return path, library
            raise KernelsUnavailableError(f"The {path} kernels disagree with the portable ones. Try another CC.")
        except KernelsUnavailableError as error:
            if wanted != "auto":
                raise
            log.warning("%s A slower path is used.", error)
    return "portable", portable

"""Builds the kernels on first use, keeps them, and picks the best path that passes its check."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_float, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.system.files import cache_folder, replacing

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "kernels"
# Contraction is off because a fused operation rounds differently, and the compiler fuses at will.
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread")
X86 = ("-mfma", "-mf16c", "-mprfchw")  # the last is the prefetch for writing, which Haswell lacks but skips
PATHS = {  # best first
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512vnni", *X86),
    "avx512bw": ("-mavx512f", "-mavx512bw", "-mavx512vl", *X86),
    "avx2": ("-mavx2", *X86),
    "neon": ("-march=armv8.2-a+dotprod",),
    "portable": (),
}
PROBE = "probe"  # built like a path
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "sg_pool_open": (c_void_p, [c_int]),
    "sg_pool_close": (None, [c_void_p]),
    "sg_pack": (None, [c_void_p, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p]),
    "sg_repack": (None, [c_void_p, c_void_p, c_int, c_int, c_int, c_float, c_void_p]),
    "sg_forward": (c_int, [c_void_p] * 3),
    "sg_draft_step": (c_int, [c_void_p] * 5 + [c_int]),
    "sg_note_target": (None, [c_void_p, c_int, c_void_p]),
    "sg_gumbel": (c_float, [c_uint64, c_int, c_int]),
    "sg_self_check": (c_uint64, []),
}


class KernelsUnavailableError(SpecguiError):
    """The C kernels cannot be had here; the torch back end can stand in."""


def find_compiler() -> list[str] | None:
    named = shlex.split(os.environ.get("CC", ""))
    choices = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in choices if shutil.which(command[0])), None)


def compile_path(path: str, output: Path, extra: Sequence[str]) -> None:
    if not (compiler := find_compiler()):
        raise KernelsUnavailableError(
            "No C compiler was found. Install gcc or clang (build-essential on Debian, "
            "`xcode-select --install` on macOS), or name one in CC."
        )
    source = SOURCES / ("probe.c" if path == PROBE else f"path_{path}.c")
    command = [*compiler, *FLAGS, *PATHS.get(path, ()), *extra, str(source), "-o", str(output), "-lm"]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        complaint = next((line for line in run.stderr.splitlines() if "error" in line), run.stderr[-300:])
        raise KernelsUnavailableError(
            f"{compiler[0]} could not build the {path} kernels ({complaint.strip()}). "
            "Install a recent gcc or clang with the C library's headers, or name one in CC."
        )


def open_library(path: str) -> ctypes.CDLL:
    library = _built(path)
    for name, (result, arguments) in SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def _library_flags() -> list[str]:
    return ["-shared", "-fPIC", *shlex.split(os.environ.get("SPECGUI_CFLAGS", ""))]


def library_file(path: str) -> Path:
    made_by = FLAGS, PATHS.get(path), _library_flags(), platform.system(), platform.machine()
    digest = hashlib.sha256(repr(made_by).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    # A folder for each, since `replacing` locks the folder.
    return cache_folder() / "kernels" / f"{path}-{digest.hexdigest()[:16]}" / f"{path}.so"


def _built(path: str) -> ctypes.CDLL:
    file, extra = library_file(path), _library_flags()
    try:
        if not file.is_file():
            with replacing(file) as partial:
                if file.is_file():  # whoever held the lock has just built it
                    shutil.copy(file, partial)
                else:
                    compile_path(path, partial, extra)
        return ctypes.CDLL(str(file))
    except OSError:  # the cache is read-only, full, damaged or mounted noexec
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compile_path(path, Path(folder, file.name), extra)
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

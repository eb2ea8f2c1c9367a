"""Compiles the kernels. It needs only the standard library, since building a wheel calls it too."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from specgui.errors import SpecguiError, how_to_install

SOURCES = Path(__file__).parent / "kernels"
SHIPPED = SOURCES.with_name("built")  # by the package's build, so that no compiler is needed after it
# Contraction is off because a fused operation rounds differently, and the compiler fuses at will.
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread")
X86 = ("-mfma", "-mf16c", "-mprfchw")  # the last is the prefetch for writing, which Haswell lacks but skips
X86_PATHS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512vnni", *X86),
    "avx512bw": ("-mavx512f", "-mavx512bw", "-mavx512vl", *X86),
    "avx2": ("-mavx2", *X86),
}
ARM_PATHS = {"i8mm": ("-march=armv8.2-a+dotprod+i8mm",), "neon": ("-march=armv8.2-a+dotprod",)}
PATHS: dict[str, tuple[str, ...]] = {**X86_PATHS, **ARM_PATHS, "portable": ()}  # best first
PROBE = "probe"  # built like a path
ZIG = "ziglang>=0.17,<0.18"
OLDEST_MACOS = "11.0"


class KernelsUnavailableError(SpecguiError):
    """The C kernels cannot be had here; the torch back end can stand in."""


def architecture() -> str:
    """The interpreter's, which on Windows may be emulated."""
    name = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def paths_for(machine: str) -> list[str]:
    return [*(X86_PATHS if machine == "x86_64" else ARM_PATHS if machine == "aarch64" else ()), "portable"]


def zig(target: str = "") -> list[str]:
    """Without a target named, zig would build even the portable path for this very CPU."""
    linux = "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    system = {"win32": "windows-gnu", "darwin": f"macos.{OLDEST_MACOS}"}.get(sys.platform, linux)
    return [sys.executable, "-m", "ziglang", "cc", "-target", target or f"{architecture()}-{system}", "-s"]


def find_compiler() -> list[str] | None:
    """The one in CC; or the system's own, whose code is the faster; or zig."""
    if named := shlex.split(os.environ.get("CC", ""), posix=sys.platform != "win32"):
        return named if shutil.which(named[0]) else None
    # On Windows, gcc does not align the stack for AVX, and clang needs Visual Studio's libraries.
    names = () if sys.platform == "win32" else ("cc", "gcc", "clang")
    own = next((found for found in map(shutil.which, names) if found and _works(found)), None)
    return [own] if own else zig() if importlib.util.find_spec("ziglang") else None


@cache
def _works(compiler: str) -> bool:
    """Linux may have gcc without the C library's headers. On macOS, `cc` may only offer to install Xcode's tools."""
    if sys.platform == "darwin" and compiler.startswith("/usr/bin/"):
        return not subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode
    command = [compiler, "-fsyntax-only", str(SOURCES / "probe.c")]
    return not subprocess.run(command, capture_output=True, check=False).returncode


def library_flags() -> list[str]:
    oldest = [f"-mmacosx-version-min={OLDEST_MACOS}"] if sys.platform == "darwin" else []
    return ["-shared", "-fPIC", *oldest, *shlex.split(os.environ.get("SPECGUI_CFLAGS", ""))]


def library_name(path: str) -> str:
    return f"{path}.dll" if sys.platform == "win32" else f"{path}.so"


def sources_digest() -> str:
    """Git on Windows may change line ends, which changes nothing that is built."""
    digest = hashlib.sha256(repr((FLAGS, PATHS, sys.platform, architecture())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


def _past_zig(flags: Sequence[str]) -> tuple[str, ...]:
    """Straight to its clang. For each set of CPU flags that zig sees, it builds Windows' C library anew, in minutes."""
    named = (flag.removeprefix("-m").replace("arch=armv8.2-a", "v8.2a") for flag in flags)
    features = (feature for names in named for feature in names.split("+"))
    return tuple(word for feature in features for word in ("-Xclang", "-target-feature", "-Xclang", f"+{feature}"))


def compile_path(path: str, output: Path, extra: Sequence[str], compiler: Sequence[str] | None = None) -> None:
    if not (compiler := compiler or find_compiler()):
        raise KernelsUnavailableError(
            "No C compiler was found. Install gcc or clang, or name one in CC, or let pip fetch one. "
            + how_to_install(f'"{ZIG}"')
        )
    source, own = SOURCES / ("probe.c" if path == PROBE else f"path_{path}.c"), PATHS.get(path, ())
    if any("zig" in Path(word).name for word in compiler):
        own = _past_zig(own)
    with tempfile.TemporaryDirectory() as folder:  # a linker may leave other files beside its output
        made = Path(folder, output.name if output.suffix in (".dll", ".exe") else library_name(path))
        command = [*compiler, *FLAGS, *own, *extra, str(source), "-o", str(made), "-lm"]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if run.returncode:
            complaint = next((line for line in run.stderr.splitlines() if "error" in line), run.stderr[-300:])
            raise KernelsUnavailableError(
                f"{' '.join(compiler[:3])} could not build the {path} kernels ({complaint.strip()}). "
                "Install a recent gcc or clang with the C library's headers, or name one in CC."
            )
        shutil.move(made, output)

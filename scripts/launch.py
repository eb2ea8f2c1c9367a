# /// script
# requires-python = ">=3.10"
# ///
"""Installs what is missing into .venv, on any system, and then does one of these.

run [FLAGS]             serves the chat. The flags go to `specgui serve`
test [ARGUMENTS]        runs the tests. The arguments go to pytest: -m "not slow" is the quick set
install [dev|vision]    nothing more. `dev` adds what the tests need, and `vision` what pictures need
"""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
TORCH_INDEX = "https://download.pytorch.org/whl"
FAILED = "The install failed, for the reason above. Mend that, and run this again."
# Oracles: tokenizers, Meta's encoder, and draft heads. Their own dependencies would clash with ours.
ORACLES: tuple[str, ...] = ("llama-models==0.3.0", "mistral-common", "speculators==0.9.0", "dflash==0.1.0")
# And the tools that write quantized checkpoints.
ORACLES += ("compressed-tensors==0.21.0", "autoawq==0.2.9", "mlx-lm==0.32.2")
ORACLES += tuple(f"{name}==0.32.5; sys_platform == 'linux'" for name in ("mlx", "mlx-cpu"))


def pip(*words: str, is_quiet: bool = False) -> bool:
    """It compiles no bytecode, most of which would never be read."""
    command = [str(PYTHON), "-m", "pip", "install", "--disable-pip-version-check", "--no-compile", *words]
    output = subprocess.DEVNULL if is_quiet else sys.stderr
    return not subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, check=False).returncode


def fingerprint() -> str:
    """With the kernels' sources, since on a machine with no compiler only an install can build them."""
    files = [ROOT / "pyproject.toml", ROOT / "requirements.txt", Path(__file__)]
    if (ROOT / "specgui/backends/cpu/built").exists():
        files += sorted((ROOT / "specgui/backends/cpu/kernels").iterdir())
    return hashlib.sha256(os.fsencode(ROOT) + b"".join(file.read_bytes() for file in files)).hexdigest()


def install_torch() -> None:
    """The usual build brings gigabytes of CUDA on Linux, and none on Windows, whatever the machine has."""
    pinned = next(line for line in (ROOT / "requirements.txt").read_text("utf-8").split() if line.startswith("torch=="))
    build = {("linux", False): "cpu", ("win32", True): "cu130"}.get((sys.platform, bool(shutil.which("nvidia-smi"))))
    if not build or pip("--no-deps", "--no-index", pinned, is_quiet=True):
        return
    if not pip("--no-deps", "--retries", "0", "--timeout", "15", "--index-url", f"{TORCH_INDEX}/{build}", pinned):
        print(f"The {build} build of torch could not be fetched, so the usual one is used.", file=sys.stderr)


def install(kind: str) -> None:
    """It does nothing if that is done already, and picks up after an interrupted run."""
    stamps = (VENV / f"installed-{done}" for done in ("dev", kind))
    if any(stamp.is_file() and stamp.read_text("utf-8") == fingerprint() for stamp in stamps):
        return
    has_pip = PYTHON.exists() and not subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode
    if not has_pip and subprocess.call([sys.executable, "-m", "venv", "--clear", VENV]):
        sys.exit(FAILED)
    print("Installing into .venv. This takes a few minutes, once.", file=sys.stderr)
    install_torch()
    is_installed = pip("-r", "requirements.txt", "-e", ".[dev]" if kind == "dev" else ".")
    if not is_installed or (kind == "dev" and not pip("--no-deps", *ORACLES)):
        sys.exit(FAILED)
    (VENV / f"installed-{kind}").write_text(fingerprint(), "utf-8")


def install_vision() -> None:
    """Only the extra's own requirement, since a running server may have asked for it."""
    install("run")
    (wanted,) = re.findall(r'^vision = \["(.*)"\]', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    if not pip(wanted):
        sys.exit(FAILED)


def become(*words: str) -> NoReturn:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile torch and Gradio anew
    if sys.platform != "win32":
        os.execv(PYTHON, [str(PYTHON), *words])
    child = subprocess.Popen([PYTHON, *words])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets Ctrl-C too, and has replies to save
    sys.exit(child.wait())


def main(command: str = "", *words: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs on whatever the system has)
        sys.exit("specgui needs Python 3.10 or later. Install it, or name it in PYTHON.")
    if command == "run":
        install("run")
        os.environ["SPECGUI_INSTALLER"] = __file__  # for an extra that a model turns out to need
        become(str(ROOT / "app.py"), *words)
    elif command == "test":
        install("dev")
        os.chdir(ROOT)
        become("-m", "pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal", *words)
    elif (command, *words) == ("install", "vision"):
        install_vision()
    elif command == "install" and words in ((), ("dev",)):
        install(words[0] if words else "run")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])

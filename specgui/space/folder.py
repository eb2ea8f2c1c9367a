"""Writes a folder that is a whole Space."""

import re
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import yaml

from specgui.errors import SpecguiError
from specgui.model import catalog, hub
from specgui.model.lora import split_scale
from specgui.settings import ModelOptions
from specgui.system.files import PACKAGE, shipped_folder

ZEROGPU_TORCH, CPU_TORCH = "2.11.0", "2.13.0"  # ZeroGPU admits only certain releases
APP = '''"""Serves specgui with the flags in specgui.yaml. A SPECGUI_* variable of the Space overrides any of them."""

import sys
from pathlib import Path

from specgui.cli.main import main

if __name__ == "__main__":
    main(["serve", "--config", str(Path(__file__).with_name("specgui.yaml")), *sys.argv[1:]])
'''
ABOUT = """
Chat with {model}. A small model guesses ahead, so the reply arrives sooner and never changes.

The owner can set the secret `SPECGUI_OWNER_TOKEN`, and enter it under Settings. The disk here does not last,
so export the chats that you want to keep.
"""


def write_space(destination: Path, options: ModelOptions, is_zerogpu: bool) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise SpecguiError(f"{destination} exists and is not empty. Name a new folder.")
    model = options.model or (catalog.GPU_DEFAULTS[0][0] if is_zerogpu else catalog.CPU_DEFAULT)
    named = [model] if options.draft in ("auto", "mtp", "self", "none") else [model, options.draft]
    others = [*(split_scale(entry)[0] for entry in options.lora), *filter(None, [options.tokenizer])]
    if local := next((name for name in [*named, *others, options.chat_format] if hub.local_path(name)), None):
        raise SpecguiError(f"A Space cannot see {local} on this machine. Upload it to the hub, and name its id.")
    front_matter = {
        "title": "specgui",
        "emoji": "⚡",
        "sdk": "gradio",
        "sdk_version": metadata.version("gradio"),
        "python_version": "3.12",
        "app_file": "app.py",
        "short_description": "Chat sped up by speculation that never changes the reply",
        "startup_duration_timeout": "1h",
        "models": [hub.HubName.parse(name).repo for name in named],
    }
    flags = {"version": 1} | options.model_dump(mode="json", exclude_defaults=True) | {"model": model}
    files = {
        "README.md": f"---\n{_yaml(front_matter)}---\n{ABOUT.format(model=model)}",
        "app.py": APP,
        "specgui.yaml": _yaml(flags),
        "requirements.txt": "\n".join(_requirements(options, is_zerogpu)) + "\n",
        "packages.txt": "build-essential\n",
    }
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder, left_out = Path(scratch, "space"), shutil.ignore_patterns("__pycache__")
        shutil.copytree(PACKAGE, folder / "specgui", ignore=left_out)
        for name in ("presets", "assets"):
            shutil.copytree(shipped_folder(name), folder / "specgui" / name, dirs_exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8", newline="\n")
        if destination.exists():
            destination.rmdir()
        folder.rename(destination)


def _yaml(content: object) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _requirements(options: ModelOptions, is_zerogpu: bool) -> list[str]:
    try:
        listed = [line for line in metadata.requires("specgui") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        listed = [
            line for line in (PACKAGE.parent / "requirements.txt").read_text("utf-8").splitlines() if line[:1].isalpha()
        ]
    # A Space installs gradio and spaces itself.
    kept = [line for line in listed if not re.match(r"(gradio|torch)\b", line)]
    if options.backend == "transformers":
        kept.append("transformers>=5")
    return [*kept, f"torch=={ZEROGPU_TORCH if is_zerogpu else CPU_TORCH}"]

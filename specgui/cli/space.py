"""`specgui space`: a folder to upload as a Hugging Face Space."""

import argparse
import logging
import shlex
from pathlib import Path

from specgui.cli.flags import read_flags
from specgui.errors import SpecguiError
from specgui.settings import ModelOptions
from specgui.space.folder import write_space

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    folder, is_zerogpu = Path(arguments.folder).expanduser(), arguments.hardware == "zerogpu"
    try:
        write_space(folder, read_flags(arguments, ModelOptions), is_zerogpu)
    except OSError as error:
        raise SpecguiError(f"Cannot write {folder}: {error.strerror}. Choose another folder.") from error
    hardware = "ZeroGPU" if is_zerogpu else "CPU"
    log.info("Create a Gradio Space with %s hardware at https://huggingface.co/new-space, then run:", hardware)
    print(f"hf upload USER/SPACE {shlex.quote(str(folder))} . --repo-type space")

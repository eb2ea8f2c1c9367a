"""`specgui export`: an ahead-of-time package."""

import argparse
import logging
import time
from pathlib import Path

from specgui.backends.torch import exporting
from specgui.backends.torch.factory import TorchFactory
from specgui.cli.flags import read_flags
from specgui.cli.terminal import ProgressLine
from specgui.errors import SpecguiError
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions

log = logging.getLogger(__name__)

BUILT_IN = {"model", "quantize", "device", "dtype", "attention", "cache_dtype", "threads", "verbose"}


def run(arguments: argparse.Namespace) -> None:
    for name in ModelOptions.describe().keys() - BUILT_IN:
        if getattr(arguments, name) is not None and (name, arguments.backend) != ("backend", "torch"):
            raise SpecguiError(f"--{name.replace('_', '-')} is not part of an exported model. Leave it out here.")
    options = ModelOptions.parse(read_flags(arguments, ModelOptions).model_dump(include=BUILT_IN))
    progress, started = ProgressLine(), time.perf_counter()
    loader = Loader(options.changed(backend="torch", draft="none"), progress)
    assert isinstance(loader.factory, TorchFactory)
    model, destination = loader.models[0], Path(arguments.output).expanduser()
    try:
        exporting.require_exportable(model, destination)
        network = loader.factory.network(model, progress)
        progress("Compiling", None)
        exporting.export(model, network, loader.factory.quantization(model), options, destination)
    except OSError as error:
        raise SpecguiError(f"Cannot write {arguments.output}: {error.strerror}. Choose another folder.") from error
    log.info("Exported in %.0f s. Use it with --model or --draft: %s", time.perf_counter() - started, arguments.output)

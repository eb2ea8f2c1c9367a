"""The program of every tensor-parallel rank but the first."""

import os
import sys
import threading
from typing import Any

from specgui.backends.factory import Model
from specgui.backends.torch import parallel, ranks
from specgui.backends.torch.factory import TorchFactory
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.memory import return_memory
from specgui.system.progress import report_nothing


def main() -> None:
    """Serves one model after another, until rank 0 is gone."""
    ranks.join()
    while True:
        try:
            on_gpus = ranks.broadcast()["on_gpus"]
        except RuntimeError:
            os._exit(0)  # a broken group can abort a normal exit, and torchrun would then wait on this rank
        local = {"device": f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpus else "cpu"}

        def prepare(options: dict[str, Any], local: dict[str, str] = local) -> tuple[TorchFactory, Model]:
            # Rank 0 has checked the memory, and has taken its share by now.
            loader = Loader(ModelOptions.parse(options | local), report_nothing, reclaimable=sys.maxsize)
            assert isinstance(loader.factory, TorchFactory)
            return loader.factory, loader.models[0]

        try:
            parallel.follow(ranks.Session(on_gpus), prepare)
        except RuntimeError as error:
            print(f"specgui: rank {os.environ['RANK']} stops: {str(error).strip()[:300]}", file=sys.stderr, flush=True)
            os._exit(1)  # a watcher may still be waiting inside torch
        return_memory()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def serve() -> None:
    """As a child of rank 0, not of torchrun."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()

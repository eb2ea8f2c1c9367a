"""An ExecuTorch program as torchchat exports it: a token and its position in, logits out, and the cache inside."""

import importlib
import importlib.util
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError, how_to_install
from specgui.model.formats.checkpoint import reading
from specgui.sampling.filters import Floats
from specgui.system.children import start_child

# Importing these registers the operators that language models are exported with.
OPERATORS = ("executorch.kernels.quantized", "executorch.extension.llm.custom_ops.custom_ops")
LENGTH_METHODS = ("get_max_context_len", "get_max_seq_len")  # where there are both, the second is of one pass
INT64 = 4  # among ExecuTorch's scalar types


def require_runtime() -> None:
    if not importlib.util.find_spec("executorch"):
        raise SpecguiError(f"A .pte file needs the executorch extra. {how_to_install('executorch')}")


class Program:
    def __init__(self, path: Path) -> None:
        self.path, self._program = path, _loaded(path)
        try:
            meta = self._program.metadata("forward")
            tokens, position = (meta.input_tensor_meta(index) for index in range(meta.num_inputs()))
            (logits,) = (meta.output_tensor_meta(index) for index in range(meta.num_outputs()))
            ranks = [len(each.sizes()) for each in (tokens, position, logits)]
            if ranks not in ([2, 1, 2], [2, 1, 3]) or {tokens.dtype(), position.dtype()} != {INT64}:
                raise ValueError(ranks)
        except (RuntimeError, ValueError, IndexError) as error:
            raise SpecguiError(
                f"{path} has no forward method that takes tokens and a position, and gives logits. "
                "Export it with its KV cache inside, as torchchat does."
            ) from error
        self.vocabulary: int = logits.sizes()[-1]

    @cached_property
    def stated_context(self) -> int | None:
        if not (name := next((name for name in LENGTH_METHODS if name in self._program.method_names), None)):
            return None
        with reading(self.path, RuntimeError, ValueError, TypeError):
            (length,) = self._program.load_method(name).execute([])
            return int(length) if int(length) > 1 else None

    def step(self, token: int, position: int) -> Floats:
        import torch

        (logits,) = self._forward.execute([torch.tensor([[token]]), torch.tensor([position])])
        return logits.reshape(-1, self.vocabulary)[-1].float().numpy().copy()

    @cached_property
    def _forward(self) -> Any:
        try:
            return self._program.load_method("forward")
        except RuntimeError as error:
            raise SpecguiError(
                f"ExecuTorch cannot load {self.path} ({str(error)[:200]}). It may need an operator or a delegate "
                "that the executorch package lacks. Export it for XNNPACK."
            ) from error


def rehearse(path: Path) -> None:
    """Some damage makes the runtime end its process. So the file is tried in another first."""
    with start_child(__name__, str(path), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        if child.wait():
            raise SpecguiError(
                f"{path} crashed ExecuTorch's runtime, so it is damaged, or too large for the memory. "
                "Download or export it again."
            )


def serve() -> None:
    """The child of `rehearse`. Errors that can be caught are left for the parent to meet, and to word."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(Exception):
        program = Program(Path(sys.argv[1]))
        for position in range(min(2, program.stated_context or 2)):
            program.step(0, position)
    os._exit(0)


def _loaded(path: Path) -> Any:
    require_runtime()
    # Its modules log to the root logger, which would then get a handler, and repeat every line of ours.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        from executorch.runtime import Runtime

        for module in OPERATORS:
            importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise SpecguiError(
            f"executorch does not load ({str(error)[:200]}). Install the release that was built for this torch."
        ) from error
    finally:
        logging.root.removeHandler(guard)
    with reading(path, RuntimeError, ValueError):
        return Runtime.get().load_program(path)

"""The processes of a tensor-parallel model, on torch.distributed: starting, messaging and losing them.

Messages go over Gloo. Sums over ranks go over NCCL on GPUs, and over Gloo on CPUs.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import _functional_collectives as collectives

from specgui.errors import SpecguiError
from specgui.system.children import start_child

IDLE = timedelta(days=365)  # a rank may wait any time for the next chat
STALLED = timedelta(minutes=10)  # for a sum, while another rank may be compiling
MESSAGE_BYTES = 256  # a pass's message fits in one broadcast
STORE_VARIABLE = "SPECGUI_RANK_STORE"


def join() -> None:
    """Under torchrun, or as one of the ranks that `Ranks` starts. torchrun's group lasts as long as the process."""
    if distributed.is_initialized():
        return
    if file := os.environ.get(STORE_VARIABLE):
        _join_file(Path(file), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        distributed.init_process_group("gloo", timeout=IDLE)


def _join_file(file: Path, rank: int, count: int) -> None:
    file.with_suffix(f".{rank}").touch()
    store = distributed.FileStore(str(file), count)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=IDLE)


def broadcast(message: Any = None) -> Any:
    """Rank 0's message, on every rank. It is JSON, so that nothing is unpickled."""
    data = bytearray(json.dumps(message).encode())
    head = torch.frombuffer(bytearray(len(data).to_bytes(4, "little")) + data.ljust(MESSAGE_BYTES), dtype=torch.uint8)
    head = head[: 4 + MESSAGE_BYTES]
    distributed.broadcast(head, 0)
    length = int(head[:4].view(torch.int32))
    if length <= MESSAGE_BYTES:
        return json.loads(head[4 : 4 + length].numpy().tobytes())
    whole = torch.frombuffer(data.ljust(length), dtype=torch.uint8)
    distributed.broadcast(whole, 0)
    return json.loads(whole.numpy().tobytes())


class Session:
    """What all ranks share while one model is loaded. Each makes its own at the same point."""

    def __init__(self, on_gpus: bool) -> None:
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self.lost: int | None = None
        self._is_leaving = False
        self._group = distributed.new_group(backend="nccl" if on_gpus else "gloo", timeout=STALLED)
        self._lifeline = distributed.new_group(backend="gloo", timeout=IDLE)
        self._on_gpus, self._peers = on_gpus, [0] if self.rank else list(range(1, self.count))
        self._watchers = [threading.Thread(target=self._watch, args=(peer,), daemon=True) for peer in self._peers]
        for watcher in self._watchers:
            watcher.start()

    def sum_ranks(self, x: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", self._group))

    def share(self, tensors: Sequence[Tensor]) -> None:
        """Fill these with rank 0's."""
        for tensor in tensors:
            distributed.broadcast(tensor, 0, self._group)

    def outcomes(self, error: str | None) -> list[str]:
        """Every rank says how a slow step went, and learns the others' errors."""
        own = torch.frombuffer(bytearray((error or "").encode()[:1000].ljust(1000)), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.count)]
        distributed.all_gather(gathered, own)
        texts = (text.numpy().tobytes().decode(errors="replace").strip() for text in gathered)
        return [f"Rank {rank}: {text}" for rank, text in enumerate(texts) if text]

    def leave(self) -> None:
        self._is_leaving = True
        for peer in self._peers:
            with suppress(RuntimeError):
                distributed.send(torch.zeros(1), peer, self._lifeline)
        for watcher in self._watchers:
            watcher.join(5)
        for group in (self._group, self._lifeline):
            with suppress(RuntimeError, ValueError):
                distributed.destroy_process_group(group)

    def _watch(self, peer: int) -> None:
        """Gloo notices a dead process at once. NCCL does not, and has to be told to stop waiting."""
        try:
            distributed.recv(torch.zeros(1), peer, self._lifeline)
        except RuntimeError:
            if self._is_leaving:  # the peer only got out first
                return
            if self.rank:
                os._exit(1)
            self.lost = self.lost or peer
            if self._on_gpus:
                distributed.distributed_c10d._abort_process_group(self._group)


class Ranks:
    """Rank 0's hold on the others. Unless torchrun has started them, it starts them, and ends them."""

    def __init__(self, count: int, on_gpus: bool) -> None:
        self._failure: str | None = None
        self.session: Session | None = None
        with ExitStack() as self._stack:
            if "WORLD_SIZE" in os.environ:
                join()
            else:
                self._start(count)
            if distributed.get_world_size() != count:
                raise SpecguiError(
                    f"torchrun started {distributed.get_world_size()} ranks. Leave out --tensor-parallel."
                )
            with self.guarded():
                broadcast({"on_gpus": on_gpus})
                self.session = Session(on_gpus)
            self._stack = self._stack.pop_all()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """After a failure the ranks may be out of step, so none is used again."""
        try:
            if not self._failure:
                yield
                return
        except RuntimeError as error:
            time.sleep(0.2)  # for a watcher to learn which
            lost = self.session and self.session.lost
            cause = f"Rank {lost} has stopped" if lost else f"The ranks failed ({str(error).strip()[:200]})"
            self._failure = f"{cause}, so the model cannot run. See its log, then load the model again."
            self._stack.close()
        raise SpecguiError(self._failure)

    def close(self) -> None:
        with self._stack, suppress(SpecguiError), self.guarded():
            broadcast({"do": "unload"})
            assert self.session
            self.session.leave()

    def _start(self, count: int) -> None:
        if distributed.is_initialized():
            raise SpecguiError("This process already has a tensor-parallel model. Close it first.")
        file = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "store")
        # All ranks are on this machine, so nothing need listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        children = []
        for rank in range(1, count):
            given = {STORE_VARIABLE: str(file), "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
            children.append(start_child("specgui.runtime.follower", env=os.environ | given, stdout=subprocess.DEVNULL))
        self._stack.callback(_end, children)
        while not all(file.with_suffix(f".{rank}").exists() for rank in range(1, count)):
            if any(child.poll() is not None for child in children):
                raise SpecguiError("A rank stopped as it started. Its error is in the log.")
            time.sleep(0.05)
        _join_file(file, 0, count)


def _end(children: Sequence["subprocess.Popen[bytes]"]) -> None:
    for child in children:
        with child:
            child.kill()
    if distributed.is_initialized():
        distributed.destroy_process_group()

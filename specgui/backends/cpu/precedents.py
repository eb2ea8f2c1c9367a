"""The memory in which the kernels keep one reply's precedents: see kernels/precedents.h."""

from ctypes import CDLL, byref

import numpy as np

from specgui.backends.base import Precedents
from specgui.backends.cpu import structs
from specgui.backends.cpu.native import allocate
from specgui.sampling.filters import Floats


class CpuPrecedents(Precedents):
    def __init__(self, library: CDLL, vocabulary: int) -> None:
        self._library = library
        self._logits = allocate(structs.PRECEDENTS * 2 * structs.round_up(vocabulary, structs.GROUP))
        self.struct = structs.Precedents(self._logits.ctypes.data, vocabulary)

    def note(self, logits: Floats, slot: int, position: int, was_read: bool) -> None:
        logits = np.ascontiguousarray(logits, np.float32)
        if len(logits) < self.struct.vocabulary:
            raise ValueError("the logits do not cover the vocabulary")
        self._library.sg_note_target(byref(self.struct), was_read, slot, position, logits.ctypes.data)

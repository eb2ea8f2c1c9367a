"""The kernels' structs and constants, read from the headers in kernels/, which explain them."""

import re
from ctypes import Structure, c_float, c_int32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from specgui.backends.cpu.compiler import SOURCES

_TEXT = "".join((SOURCES / f"{name}.h").read_text("utf-8") for name in ("types", "precedents", "draft"))
_CODE = re.sub(r"/\*.*?\*/", "", _TEXT, flags=re.DOTALL)
_TYPES = {"int32_t": c_int32, "uint64_t": c_uint64, "float": c_float}


def _constant(name: str) -> int:
    (value,) = re.findall(rf"\b{name} = (\d+)", _CODE)
    return int(value)


def _struct(name: str) -> Any:
    (body,), fields = re.findall(rf"typedef struct {{([^}}]*)}} {name};", _CODE), []
    for kind, members in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
        for star, member, length in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?", members):
            one: Any = c_void_p if star else _TYPES[kind]
            fields.append((member, one * _constant(length) if length else one))
    return type(name, (Structure,), {"_fields_": fields})


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


GROUP, PANEL, STRIP, BOUNDED, SLOT_BLOCK = map(_constant, ("GROUP", "PANEL", "STRIP", "BOUNDED", "SLOT_BLOCK"))
MAX_ROWS, MAX_HEAD, MAX_QUERIES = map(_constant, ("MAX_ROWS", "MAX_HEAD", "MAX_QUERIES"))
MAX_NODES, PRECEDENTS, PACKET_BYTES = _constant("MAX_NODES"), _constant("PRECEDENTS"), 48
Op, Program, Batch = map(_struct, ("Op", "Program", "Batch"))
Precedents, Root, Node, Shortlist, Growth = map(_struct, ("Precedents", "Root", "Node", "Shortlist", "Growth"))
BRANCH_FLOATS = MAX_ROWS * _constant("MAX_KEY_SIZE") * _constant("STATE_STRIP")
CHOICE_BYTES = 12
Kind = IntEnum(
    "Kind",
    "EMBED NORM QUANTIZE LINEAR HEAD ROTATE STORE ATTEND GATE SELECT HEAD_NORM ADD CAP ROUTE GATHER SCATTER COPY KEEP "
    "MULTIPLY SCALE COLUMNS CONVOLVE DELTA_RULE REMEMBER RECALL INDEX POOL CHOOSE ATTEND_CHOSEN PATCH",
    start=0,
)
Sight = IntEnum("Sight", "CAUSAL WHOLE_CHAINS WHOLE_PICTURES", start=0)
ACTIVATIONS = ("none", "sigmoid", "silu", "gelu", "clamped")
# GGUF's types in the order of their codes, each with the groups and the bytes of one block.
BLOCK_TYPES = {
    name: (int(groups), int(size))
    for name, groups, size in re.findall(r"X\((\w+), [^,]+, (\d), (\d+)\)", (SOURCES / "repack.h").read_text("utf-8"))
}
FetchWay = IntEnum("FetchWay", "INTO_L2 INTO_L1 INSISTENTLY", start=0)

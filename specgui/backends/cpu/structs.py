"""ctypes mirrors of the structs in kernels/, where the fields are explained. A test holds them to the headers."""

from ctypes import Structure, c_float, c_int32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

GROUP = PANEL = 32
STRIP = 16
BOUNDED = 64
SLOT_BLOCK = 512
MAX_ROWS = MAX_HEAD = 256
MAX_QUERIES = 64
PACKET_BYTES = 52
CANDIDATES = 32
MAX_NODES = 1024
PRECEDENTS = 64

Kind = IntEnum(
    "Kind",
    "EMBED NORM QUANTIZE LINEAR HEAD ROTATE STORE ATTEND GATE SELECT HEAD_NORM ADD CAP ROUTE GATHER SCATTER",
    start=0,
)
FetchWay = IntEnum("FetchWay", "INTO_L2 INTO_L1 SIDE_BY_SIDE INSISTENTLY", start=0)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Op(Structure):
    _fields_ = (
        *_fields(c_int32, "kind format inputs outputs first count"),
        *_fields(c_float, "constant cap"),
        *_fields(c_void_p, "source out table other"),
    )


class Program(Structure):
    _fields_ = (
        ("ops", c_void_p),
        *_fields(c_int32, "op_count vocabulary heads kv_heads head_size slot_count context max_rows"),
        *_fields(c_void_p, "seen scores logits"),
        *_fields(c_int32, "fetch_way panels_abreast lead_abreast"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "rows table outputs panels"),
        *_fields(c_int32, "row_count table_size output_count panel_count"),
    )


class Precedents(Structure):
    _fields_ = (
        ("logits", c_void_p),
        *_fields(c_int32, "vocabulary newest"),
        *_fields(c_int32 * PRECEDENTS, "slots positions sides"),
    )


class Root(Structure):
    _fields_ = (
        ("stream", c_uint64),
        *_fields(c_int32, "position depth top_k chain"),
        *_fields(c_float, "temperature top_p min_p"),
        *_fields(c_int32, "table_start length unread"),
        *_fields(c_void_p, "bias precedents"),
    )


class Node(Structure):
    _fields_ = (*_fields(c_int32, "root parent token depth slot"), *_fields(c_float, "confidence value"))


class Shortlist(Structure):
    _fields_ = (("tokens", c_int32 * CANDIDATES), ("probabilities", c_float * CANDIDATES))


class Growth(Structure):
    _fields_ = (
        *_fields(c_void_p, "roots spare_slots nodes shortlists hurdles"),
        *_fields(c_int32, "root_count spare_count vocabulary hurdle_count most_leaves"),
        ("step_cost", c_float),
        *_fields(c_int32, "node_count spares_used leaf_count"),
        ("leaves", c_int32 * MAX_ROWS),
    )

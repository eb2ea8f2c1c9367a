"""Python's reading of the kernels' structs and constants, against what a C compiler makes of the headers."""

import ctypes
import subprocess

from specgui.backends.cpu import compiler, structs
from specgui.model import weights
from specgui.model.config import REMEMBERED_ROWS
from specgui.model.families.base import MOST_EXPERTS, MOST_TAPS

C_TYPES = {ctypes.c_int32: "int32_t", ctypes.c_uint64: "uint64_t", ctypes.c_float: "float"}
SIZES = {"PACKET_BYTES": "sizeof(Packet)", "CHOICE_BYTES": "sizeof(Choice)"}


def claims():
    for name, value in vars(structs).items():
        if isinstance(value, type) and value.__base__ is ctypes.Structure:
            yield f"sizeof({name}) == {ctypes.sizeof(value)}"
            for field, kind in value._fields_:
                member, place = f"(({name} *)0)->{field}", getattr(value, field)
                yield f"offsetof({name}, {field}) == {place.offset} && sizeof({member}) == {place.size}"
                if issubclass(kind, ctypes.Array):
                    member, kind = f"{member}[0]", kind._type_
                is_pointer = f"__builtin_classify_type({member}) == __builtin_classify_type((void *)0)"
                yield f"_Generic({member}, {C_TYPES[kind]}: 1, default: 0)" if kind in C_TYPES else is_pointer
        elif name.isupper() and isinstance(value, int):
            yield f"{SIZES.get(name, name)} == {value}"
    yield from (f"OP_{kind.name} == {kind.value}" for kind in structs.Kind)
    yield from (f"{way.name} == {way.value}" for way in structs.FetchWay)
    yield f"FETCH_WAYS == {len(structs.FetchWay)} && SHIFTED == {weights.SHIFTED} && HALVED == {weights.HALVED}"
    yield f"TABLED == {weights.TABLED} && REMEMBERED_ROWS == {REMEMBERED_ROWS} && MAX_EXPERTS == {MOST_EXPERTS}"
    yield f"MAX_TAPS == {MOST_TAPS}"
    yield from (
        f"{name.upper().replace('NONE', 'AS_IT_IS')} == {code}" for code, name in enumerate(structs.ACTIVATIONS)
    )


def complaints(claimed):
    source = '#include "path_portable.c"\n#include <stddef.h>\n'
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claimed)
    command = [*compiler.find_compiler(), "-fsyntax-only", "-w", f"-I{compiler.SOURCES}", "-xc", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_every_field_and_constant_has_the_same_name_place_and_type_in_c():
    assert not complaints(claims())
    assert "GROUP == 31" in complaints(["GROUP == 31"])

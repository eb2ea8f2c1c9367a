"""How many fast cores there are. A slow one would hold up the end of every operation that it had a part in."""

import ctypes
import os
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

DEVICES = Path("/sys/devices")


def fast_cores() -> int:
    """Physical ones: a core's second hardware thread adds no memory bandwidth."""
    if sys.platform == "linux":
        return on_linux(os.sched_getaffinity(0))
    if sys.platform == "win32":
        size, describe = ctypes.c_ulong(), ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        describe(0, None, ctypes.byref(size))  # 0 asks for cores
        if describe(0, records := ctypes.create_string_buffer(size.value), ctypes.byref(size)):
            return on_windows(records.raw)
    if sys.platform == "darwin":
        told = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, check=False)
        if told.stdout.strip().isdigit():
            return int(told.stdout)
    import psutil

    return psutil.cpu_count(logical=False) or 1


def on_linux(allowed: set[int], devices: Path = DEVICES) -> int:
    """Among the `allowed` CPUs. Intel lists its slow cores; on Arm, a little one has under half the top capacity."""
    fast, cpus = allowed, devices / "system/cpu"
    with suppress(OSError, ValueError):
        capacities = {cpu: int((cpus / f"cpu{cpu}/cpu_capacity").read_text()) for cpu in allowed}
        fast = {cpu for cpu in allowed if 2 * capacities[cpu] >= max(capacities.values())}
    with suppress(OSError, ValueError):
        for stretch in (devices / "cpu_atom/cpus").read_text().split(","):
            first, _, last = stretch.partition("-")
            fast = fast.difference(range(int(first), int(last or first) + 1))
    try:
        return len({(cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in fast or allowed})
    except OSError:
        return len(fast or allowed)


def on_windows(records: bytes) -> int:
    """Each core's record has its kind and size, a byte of flags, and a class that is higher for a faster core."""
    classes, start = [], 0
    while start < len(records):
        _, size, _, efficiency_class = struct.unpack_from("<IIBB", records, start)
        classes.append(efficiency_class)
        start += size
    return classes.count(max(classes))

"""How many cores and how much memory this process may really use."""

import math
import os
import platform
import re
import sys
from pathlib import Path

from specgui.system.cores import fast_cores

CGROUP = Path("/sys/fs/cgroup")


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # absent, or "max"
        return []


def _cgroup_folders(root: Path) -> list[Path]:
    """Our own group and those above it: a limit on any of them binds."""
    try:
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    except OSError:
        own = Path()
    return [root / folder for folder in (own, *own.parents)]


def cpu_quota(root: Path = CGROUP) -> float:
    limits = [_numbers(folder / "cpu.max") for folder in _cgroup_folders(root)]
    limits.append(_numbers(root / "cpu/cpu.cfs_quota_us") + _numbers(root / "cpu/cpu.cfs_period_us"))
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2 and min(limit) > 0), default=math.inf)


def default_threads(root: Path = CGROUP) -> int:
    # A Space sees its host's cores, and is told its own share in CPU_CORES.
    granted = os.environ.get("CPU_CORES", "")
    return max(1, int(min(fast_cores(), cpu_quota(root), int(granted) if granted.isdecimal() else math.inf)))


def processor() -> str:
    """Enough to tell one kind from another, where machines share a cache folder."""
    if sys.platform != "linux":
        return platform.processor()
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return " ".join(re.findall(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", first, re.MULTILINE))


def available_memory(root: Path = CGROUP) -> int:
    import psutil

    limits = [limit for folder in _cgroup_folders(root) for limit in _numbers(folder / "memory.max")]
    limits += _numbers(root / "memory/memory.limit_in_bytes")
    # A group's own usage figure counts file cache, which would be given up on demand.
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def peak_memory() -> int:
    """The most that this process has had resident, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

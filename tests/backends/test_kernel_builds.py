"""Building the kernels: other CPUs, sanitizers, and what happens when a build is bad."""

import os
import shutil
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from random_backends import IDS, backend_on
from support import ROOT, ask, logits_of, needs_zig
from tiny_models import FAMILIES, save_llama

import specgui
from specgui.backends import choice
from specgui.backends.cpu import build, compiler
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.cpu.native import Kernels
from specgui.settings import ModelOptions
from specgui.system import cores, machine

MAIN = """#include <stdint.h>
#include <stdio.h>
uint64_t sg_self_check(void);
int main(void) { printf("%llu", (unsigned long long)sg_self_check()); }
"""
PROBE_MAIN = """int sg_cpu_runs(const char *path);
int main(int count, char **words) { return !sg_cpu_runs(words[1]); }
"""
WINDOWS_MAIN = """#include <stdio.h>
#include <windows.h>
int main(int count, char **words) {
    int (*runs)(const char *) = (void *)GetProcAddress(LoadLibraryA("probe"), "sg_cpu_runs");
    unsigned long long (*check)(void) = (void *)GetProcAddress(LoadLibraryA(words[1]), "sg_self_check");
    printf("%d %d %llu", runs(words[1]), runs("neon"), check());
}
"""
needs_arm = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and an Arm compiler",
)
# A preloaded sanitizer would slow the compiler several times over.
NOT_INHERITED = "import os, sys; del os.environ['LD_PRELOAD']"


def self_check_output(tmp_path, path, flags, runner=()):
    (tmp_path / "main.c").write_text(MAIN)
    compiler.compile_path(path, tmp_path / "check", [str(tmp_path / "main.c"), "-Wall", "-Werror", *flags])
    run = subprocess.run([*runner, tmp_path / "check"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return int(run.stdout)


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize(("path", "cpu"), [("i8mm", "max"), ("neon", "neoverse-n1"), ("portable", "cortex-a53")])
def test_arm_gives_our_results(tmp_path, monkeypatch, path, cpu):
    expected = build.open_library("portable").sg_self_check()
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    assert self_check_output(tmp_path, path, ["-static"], ["qemu-aarch64", "-cpu", cpu]) == expected != 0


@needs_arm
@pytest.mark.parametrize(
    ("cpu", "paths"),
    [("max", ["i8mm", "neon", "portable"]), ("neoverse-n1", ["neon", "portable"]), ("cortex-a53", ["portable"])],
)
def test_each_arm_path_is_offered_only_where_it_runs(tmp_path, monkeypatch, cpu, paths):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    (tmp_path / "main.c").write_text(PROBE_MAIN)
    compiler.compile_path(compiler.PROBE, tmp_path / "probe", [str(tmp_path / "main.c"), "-Wall", "-Werror", "-static"])
    command = ["qemu-aarch64", "-cpu", cpu, tmp_path / "probe"]
    assert [path for path in compiler.PATHS if not subprocess.call([*command, path])] == paths


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or compiler.architecture() != "x86_64", reason="needs qemu-user")
@pytest.mark.parametrize(
    ("cpu", "paths"), [("Haswell", ["avx2", "portable"]), ("IvyBridge", ["portable"]), ("Haswell,-xsave", ["portable"])]
)
def test_each_x86_path_is_offered_only_where_it_runs(tmp_path, cpu, paths):
    (tmp_path / "main.c").write_text(PROBE_MAIN)
    compiler.compile_path(compiler.PROBE, tmp_path / "probe", [str(tmp_path / "main.c"), "-Wall", "-Werror"])
    command = ["qemu-x86_64", "-cpu", cpu, tmp_path / "probe"]
    assert [path for path in compiler.PATHS if not subprocess.call([*command, path])] == paths


@pytest.mark.slow
@needs_zig
@pytest.mark.skipif(not shutil.which("wine"), reason="needs wine")
def test_the_library_for_windows_gives_our_results(tmp_path):
    """The best path that this CPU has, as the probe for Windows tells it. The check runs on two threads."""
    path, zig = build.runnable_paths()[0], compiler.zig("x86_64-windows-gnu")
    for each in (compiler.PROBE, path):
        compiler.compile_path(each, tmp_path / f"{each}.dll", ["-shared", "-Wall", "-Werror"], zig)
    (tmp_path / "main.c").write_text(WINDOWS_MAIN)
    # From this same folder: zig builds its C library anew for each that it is run in.
    subprocess.run([*zig, "-O3", tmp_path / "main.c", "-o", tmp_path / "main.exe"], check=True)
    env = os.environ | {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    told = subprocess.run(["wine", "main.exe", path], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True).stdout
    assert told == f"1 0 {build.open_library('portable').sg_self_check()}"


@pytest.mark.slow
@needs_zig
@pytest.mark.parametrize("path", [compiler.PROBE, "i8mm", "neon"])
def test_the_kernels_compile_for_macos(tmp_path, path):
    flags = ["-shared", "-O1", "-DQUICK_BUILD", "-Wall", "-Werror"]
    compiler.compile_path(path, tmp_path / "built", flags, compiler.zig(f"aarch64-macos.{compiler.OLDEST_MACOS}"))
    assert (tmp_path / "built").read_bytes().startswith(bytes.fromhex("cffaedfe 0c000001"))  # Mach-O, for Arm


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
def test_every_path_under_the_address_and_undefined_behaviour_sanitizers():
    preload = [
        subprocess.check_output([*compiler.find_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SPECGUI_CFLAGS": "-Og -DQUICK_BUILD -fsanitize=address,undefined -fno-sanitize-recover=all",
    }
    chosen = "matches_the_reference or (any_tree and 0) or out_of_range or each_guess or fewer_steps or quantizing"
    chosen += " or in_pieces or test_precedents or (renumbered and cpu) or (makers and DSpark)"
    command = [
        sys.executable,
        "-c",
        f"{NOT_INHERITED}; import pytest; sys.exit(pytest.main())",
        "-qs",
        "-p",
        "no:cacheprovider",
        "tests/backends/test_kernels.py",
        "tests/speculation/test_cpu_drafter.py",
        "tests/speculation/test_precedents.py",
        "tests/speculation/test_translation.py",
        "tests/speculation/test_heads.py",
        "-k",
        chosen,
    ]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
def test_the_thread_pool_under_the_thread_sanitizer(tmp_path):
    """Passes, draft trees and packing, on more threads than cores."""
    library = subprocess.check_output([*compiler.find_compiler(), "-print-file-name=libtsan.so"], text=True).strip()
    env = {
        "TSAN_OPTIONS": "halt_on_error=1 report_thread_leaks=0 report_mutex_bugs=0",
        "OMP_NUM_THREADS": "1",
        "SPECGUI_CFLAGS": "-O0 -DQUICK_BUILD -fsanitize=thread",
    }
    folder = save_llama(tmp_path, **FAMILIES["Mixtral"], hidden_size=128)
    # The sanitizer needs addresses that are not randomised.
    script = f"{NOT_INHERITED}; from specgui.cli.main import main; main(sys.argv[1:])"
    command = ["setarch", "-R", "env", f"LD_PRELOAD={library}", sys.executable, "-c", script, "generate"]
    flags = f"--model {folder} --draft self --threads 4 --n 2 --max-tokens 20 --draft-tokens 6 --context 256"
    run = subprocess.run(
        [*command, *flags.split(), "--prompt", "fox " * 50],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "4 threads" in run.stderr, run.stderr[-3000:]


def test_a_path_that_disagrees_is_passed_over(monkeypatch, caplog):
    paths, real = build.runnable_paths(), build.open_library
    if len(paths) == 1:
        pytest.skip("only the portable path runs here")

    def with_a_fault(path):
        library = real(path)
        if path == paths[0]:
            library.sg_self_check = lambda: 1
        return library

    monkeypatch.setattr(build, "open_library", with_a_fault)
    assert build.choose_library()[0] == paths[1]
    assert "disagree" in caplog.text
    with pytest.raises(specgui.SpecguiError, match="disagree"):
        build.choose_library(paths[0])


def test_starts_that_meet_an_empty_cache_build_each_path_once_and_both_together(tmp_path, monkeypatch):
    best = build.choose_library()[0]
    ready = {path: Path(build._built(path)._name) for path in (compiler.PROBE, "portable", best)}
    compiled, all_started, both_building = [], threading.Barrier(3), threading.Barrier(len(ready) - 1)

    def compile_path(path, output, extra):
        compiled.append(path)
        if path != compiler.PROBE:
            both_building.wait(30)
        time.sleep(0.2)  # so that the other starts queue for the lock
        shutil.copy(ready[path], output)

    def start(_):
        all_started.wait()
        return build.choose_library()[0]

    monkeypatch.setattr(compiler, "compile_path", compile_path)
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(start, range(3))) == [best] * 3
    assert sorted(compiled) == sorted(ready)


def test_without_a_compiler_torch_stands_in(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    with specgui.load(tiny, device="cpu") as generator:
        assert "torch" in generator.description and "No C compiler" in generator.notices[0]
        assert ask(generator).ids
    with pytest.raises(specgui.SpecguiError, match="Install gcc"):
        specgui.load(tiny, backend="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="its stand-in for gcc is a shell script")
@needs_zig
def test_zig_is_taken_only_when_no_other_compiler_works(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    assert compiler.find_compiler() == [shutil.which("cc")]
    (tmp_path / "gcc").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.find_compiler() == compiler.zig()


def test_a_mac_takes_the_kernels_unless_its_gpu_is_named(monkeypatch):
    monkeypatch.setattr(choice.platform, "system", lambda: "Darwin")
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch.backends.mps.is_macos_or_newer", lambda *version: True)
    assert isinstance(choice.choose(ModelOptions(), for_sizes=True), CpuFactory)
    assert choice.choose(ModelOptions(device="mps"), for_sizes=True).device.type == "mps"


def test_built_kernels_need_no_compiler(monkeypatch):
    path = Kernels(1).path
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Kernels(1).path == path


def test_idle_threads_sleep():
    backend = backend_on("auto", threads=4)
    logits_of(backend, IDS[:40])
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.25  # one spinning thread would use twice that


@pytest.mark.parametrize(
    ("files", "granted", "expected"),
    [
        ({}, "", 16),
        ({"cpu.max": "max 100000"}, "", 16),
        ({"cpu.max": "250000 100000"}, "", 2),
        ({"cpu.max": "50000 100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, "", 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "4", 4),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, granted, expected):
    monkeypatch.setattr(machine, "fast_cores", lambda: 16)
    monkeypatch.setenv("CPU_CORES", granted)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert machine.default_threads(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is read on Linux")
def test_threads_follow_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    assert machine.fast_cores() == 1


@pytest.mark.parametrize(
    ("siblings", "capacities", "slow", "allowed", "expected"),
    [
        (["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"], None, "4-7\n", range(8), 2),  # two fast cores, and four slow
        (
            ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"],
            None,
            "4,5-7\n",
            range(5, 8),
            3,
        ),  # only slow ones are allowed
        ("01234567", [325] * 4 + [828] * 3 + [1024], None, range(8), 4),  # little, big and prime
        ("0123", [1024] * 4, None, range(4), 4),
    ],
)
def test_slow_cores_are_left_out_on_linux(tmp_path, siblings, capacities, slow, allowed, expected):
    for cpu, listed in enumerate(siblings):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(listed)
        if capacities:
            (folder.parent / "cpu_capacity").write_text(f"{capacities[cpu]}\n")
    if slow:
        (tmp_path / "cpu_atom").mkdir()
        (tmp_path / "cpu_atom/cpus").write_text(slow)
    assert cores.on_linux(set(allowed), tmp_path) == expected


def test_slow_cores_are_left_out_on_windows():
    assert cores.on_windows(b"".join(struct.pack("<IIBB38x", 0, 48, kind, kind) for kind in [1] * 6 + [0] * 8)) == 6

"""Building the kernels: other CPUs, sanitizers, and what happens when a build is bad."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from random_backends import IDS, backend_on
from support import ROOT, ask, logits_of
from tiny_models import FAMILIES, save_llama

import specgui
from specgui.backends.cpu import build
from specgui.backends.cpu.native import Kernels
from specgui.system import machine

MAIN = """#include <stdint.h>
#include <stdio.h>
uint64_t sg_self_check(void);
int main(void) { printf("%llu", (unsigned long long)sg_self_check()); }
"""
PROBE_MAIN = """int sg_cpu_runs(const char *path);
int main(int count, char **words) { return !sg_cpu_runs(words[1]); }
"""
needs_arm = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and an Arm compiler",
)
# A preloaded sanitizer would slow the compiler several times over.
NOT_INHERITED = "import os, sys; del os.environ['LD_PRELOAD']"


def self_check_output(tmp_path, path, flags, runner=()):
    (tmp_path / "main.c").write_text(MAIN)
    build.compile_path(path, tmp_path / "check", [str(tmp_path / "main.c"), "-Wall", "-Werror", *flags])
    run = subprocess.run([*runner, tmp_path / "check"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return int(run.stdout)


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize("path", ["neon", "portable"])
def test_arm_gives_our_results(tmp_path, monkeypatch, path):
    expected = build.open_library("portable").sg_self_check()
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    assert self_check_output(tmp_path, path, ["-static"], ["qemu-aarch64", "-cpu", "neoverse-n1"]) == expected != 0


@needs_arm
@pytest.mark.parametrize(("cpu", "paths"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a53", ["portable"])])
def test_neon_is_offered_only_where_it_has_dot_products(tmp_path, monkeypatch, cpu, paths):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    (tmp_path / "main.c").write_text(PROBE_MAIN)
    build.compile_path(build.PROBE, tmp_path / "probe", [str(tmp_path / "main.c"), "-Wall", "-Werror", "-static"])
    command = ["qemu-aarch64", "-cpu", cpu, tmp_path / "probe"]
    assert [path for path in build.PATHS if not subprocess.call([*command, path])] == paths


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
def test_every_path_under_the_address_and_undefined_behaviour_sanitizers():
    compiler = build.find_compiler()
    preload = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SPECGUI_CFLAGS": "-Og -fsanitize=address,undefined -fno-sanitize-recover=all",
    }
    chosen = "matches_the_reference or (any_tree and 0) or out_of_range or each_guess or fewer_steps or quantizing"
    chosen += " or test_precedents or (renumbered and cpu) or (makers and DSpark)"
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
    library = subprocess.check_output([*build.find_compiler(), "-print-file-name=libtsan.so"], text=True).strip()
    env = {
        "TSAN_OPTIONS": "halt_on_error=1 report_thread_leaks=0 report_mutex_bugs=0",
        "OMP_NUM_THREADS": "1",
        "SPECGUI_CFLAGS": "-O0 -fsanitize=thread",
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
    ready = {path: Path(build._built(path)._name) for path in (build.PROBE, "portable", best)}
    compiled, all_started, both_building = [], threading.Barrier(3), threading.Barrier(len(ready) - 1)

    def compile_path(path, output, extra):
        compiled.append(path)
        if path != build.PROBE:
            both_building.wait(30)
        time.sleep(0.2)  # so that the other starts queue for the lock
        shutil.copy(ready[path], output)

    def start(_):
        all_started.wait()
        return build.choose_library()[0]

    monkeypatch.setattr(build, "compile_path", compile_path)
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
    monkeypatch.setattr(machine, "physical_cores", lambda: 16)
    monkeypatch.setenv("CPU_CORES", granted)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert machine.default_threads(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is read on Linux")
def test_threads_follow_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    assert machine.physical_cores() == 1

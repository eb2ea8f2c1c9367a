"""A job in another process is stopped when it costs too much, and the next one runs."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from specgui.errors import InputError
from specgui.system import workers
from specgui.system.workers import Unfinished, Worker, Workers, within


def call(function, *arguments):
    return function(*arguments)


def backtrack():
    return re.match("(a+)+b", "a" * 60)


def give_up_on_one_step():
    return within(0.05, backtrack), within(5, lambda: "done")


def hoard():
    held = b"x" * (200 << 20)
    time.sleep(60)
    return len(held)


def refuse():
    raise InputError("Try another.")


def wait_for(file):
    file.with_suffix(".started").touch()
    until(file.exists)


def until(condition):
    """Not support.py's, which each worker would then have to import."""
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("the condition never held")


class Remembering:
    def __init__(self):
        self.seen = []

    def __call__(self, text):
        self.seen.append(text)
        return self.seen


@pytest.mark.parametrize(
    ("job", "seconds", "cause"),
    [
        ((backtrack,), 1, "more than 1 s"),
        ((hoard,), 30, "150 MB of memory"),
        ((os._exit, 1), 30, "process ended"),
        ((int, "x"), 30, "invalid literal"),
    ],
)
def test_a_job_that_goes_wrong_does_not_harm_the_next(monkeypatch, job, seconds, cause):
    monkeypatch.setattr(workers, "MOST_MEMORY", 150 << 20)
    pool = Workers(call, most=1, patience=0)
    with pytest.raises(Unfinished, match=cause):
        pool.run(*job, seconds=seconds)
    assert pool.run(print, "noise", seconds=30) is None and pool.run(str.upper, "é\ud800", seconds=30) == "É\ud800"


def test_a_step_is_given_up_inside_a_regular_expression_and_our_errors_come_back():
    with closing(Worker(call)) as worker:
        assert worker.run(give_up_on_one_step, seconds=30) == (None, "done")
        with pytest.raises(InputError, match="Try another"):
            worker.run(refuse, seconds=30)


def test_a_long_job_holds_up_nobody_else(tmp_path):
    pool, files = Workers(call, most=2, patience=0.1), [tmp_path / "first", tmp_path / "second"]
    with ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(pool.run, wait_for, files[0], seconds=30)
            until(files[0].with_suffix(".started").exists)
            assert pool.run(abs, -1, seconds=30) == 1
            threads.submit(pool.run, wait_for, files[1], seconds=30)
            until(files[1].with_suffix(".started").exists)
            with pytest.raises(Unfinished, match="busy"):
                pool.run(abs, -1, seconds=30)
        finally:
            for file in files:
                file.touch()


@pytest.mark.slow
def test_what_a_job_has_read_is_forgotten():
    with closing(Worker(Remembering())) as worker:
        worker.run("a", seconds=30)
        assert worker.run("b", seconds=30) == ["a", "b"]
        time.sleep(workers.KEEP_SECONDS + 1)
        assert worker.run("c", seconds=30) == ["c"]


def test_a_worker_ends_with_a_server_that_is_killed(tmp_path):
    script = "import pathlib, sys, test_workers as t; t.Worker(t.wait_for).run(pathlib.Path(sys.argv[1]), seconds=60)"
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (here, here.parents[1])))}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "never"], env=environment) as server:
        until((tmp_path / "never.started").exists)
        (child,) = psutil.Process(server.pid).children()
        server.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(1000):  # less than the job itself would wait
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.02)
        raise AssertionError("the worker is still there")

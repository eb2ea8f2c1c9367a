"""Hugging Face Spaces: the repository as it is, `specgui space`, and ZeroGPU."""

import json
import os
import re
import shlex
import urllib.request

import pytest
import yaml
from browsing import say
from mock_hub import files_of, mock_hub
from packaging.requirements import Requirement
from playwright.sync_api import expect
from servers import Server, call, mock_server
from support import ROOT, ask, eventually, user

from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

# Not SYSTEM=spaces, with which Gradio opens a port of its own on every interface.
SPACE = {"SPACE_ID": "us/chat", "SPACE_HOST": "us-chat.hf.space", "CPU_CORES": "1"}
# The real package, but for its need of a CUDA build, and the two steps in a child that need a GPU.
WITHOUT_A_GPU = """import torch
torch.version.cuda = torch.version.cuda or "12.8"
vars(torch._C).setdefault("_cuda_init", None)
torch.cuda._is_in_bad_fork = bool
import spaces.zero.torch as zero
zero.init = zero.move = lambda *_, **__: None
"""


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text("utf-8").split("---\n")[1])


def requirements(folder):
    lines = (folder / "requirements.txt").read_text().splitlines()
    return {found.name: found.specifier for found in (Requirement(line) for line in lines if line[0] != "#")}


def test_the_repository_is_a_space():
    card = front_matter(ROOT)
    assert card["sdk"] == "gradio" and (ROOT / card["app_file"]).is_file() and len(card["short_description"]) <= 60
    assert card["sdk_version"] in requirements(ROOT)["gradio"]
    assert "build-essential" in (ROOT / "packages.txt").read_text()


@pytest.mark.parametrize(("hardware", "torch"), [("cpu", "2.13.0"), ("zerogpu", "2.11.0")])
def test_a_written_folder(run, tmp_path, hardware, torch):
    folder = tmp_path / "my space"
    shown = run(
        "space", folder, "--hardware", hardware, "--model", "us/big@v2", "--draft", "us/small", "--context", 512
    )
    assert shlex.split(shown.out) == ["hf", "upload", "USER/SPACE", str(folder), ".", "--repo-type", "space"]
    assert front_matter(folder)["models"] == ["us/big", "us/small"] and torch in requirements(folder)["torch"]
    assert requirements(folder).keys() == requirements(ROOT).keys() - {"gradio"}
    assert yaml.safe_load((folder / "specgui.yaml").read_text())["context"] == 512
    with pytest.raises(SystemExit, match="is not empty"):
        run("space", folder)
    with pytest.raises(SystemExit, match="cannot see"):
        run("space", tmp_path / "other", "--model", folder)


@pytest.mark.slow
def test_a_written_folder_answers_visitors(run, visit, tiny, tmp_path):
    run("space", tmp_path / "space", "--model", "us/tiny")
    with (
        mock_hub({"us/tiny@main": files_of(tiny)}, tmp_path / "home") as hub,
        Server(
            tmp_path,
            cwd=tmp_path / "space",
            env=hub.env | SPACE | {"SPECGUI_HOST": "127.0.0.1", "SPECGUI_MAX_TOKENS": "9"},
        ) as server,
    ):
        page = visit(server, strict=False)
        say(page, "Hello")
        expect(page.locator("#warnings")).to_contain_text("disk does not last")
        expect(page.locator("#role")).to_contain_text("You are a visitor")
        assert "kernels, 1 threads" in call(f"{server.url}/v1/models")[1]["data"][0]["description"]


@pytest.mark.slow
def test_zerogpu_generates_in_a_forked_process(visit, tiny, tiny_draft, torch_generator, tmp_path):
    calls = []

    def scheduler(request):
        calls.append(request.path)
        if request.path.startswith("/schedule") and "no quota" in calls:
            return request.answer(429, {"left": 0, "wait": 600})
        return request.answer(200, {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "token"})

    def count(action):
        return sum(path.startswith(f"/{action}") for path in calls)

    (tmp_path / "app.py").write_text(WITHOUT_A_GPU + (ROOT / "app.py").read_text())
    flags = ["--model", tiny, "--draft", tiny_draft, "--dtype", "float32", "--host", "127.0.0.1", "--max-tokens", 9]
    with mock_server(scheduler) as url:
        env = SPACE | {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": url}
        with Server(tmp_path, *flags, cwd=tmp_path, env=env) as server:
            chat, body = (
                f"{server.url}/v1/chat/completions",
                {"messages": user("Hello there"), "seed": 1, "max_tokens": 32},
            )
            answer = call(chat, body | {"draft_tokens": 3})[1]
            assert (
                answer["choices"][0]["message"]["content"] == ask(torch_generator).text and answer["stats"]["accepted"]
            )
            child = int(next(path for path in calls if path.startswith("/allow")).rpartition("pid=")[2])
            assert count("startup-report") == 1 and child not in (server.process.pid, os.getpid())
            endless = json.dumps(body | {"stream": True, "ban_eos_token": True, "max_tokens": 2048}).encode()
            with urllib.request.urlopen(chat, endless) as stream:
                stream.read(2000)
            eventually(lambda: count("release") == 2)
            for_32, for_2048 = map(int, re.findall(r"^/schedule.*durationSeconds=(\d+)", "\n".join(calls), re.M))
            assert for_32 <= 20 and for_32 <= for_2048 <= 60
            say(visit(server, strict=False), "Hello")
            calls.append("no quota")
            status, answer = call(chat, body)
            assert status == 503 and "GPU limit" in answer["error"]["message"]


@pytest.mark.slow
def test_zerogpu_asks_for_a_time_that_follows_max_tokens(tiny, monkeypatch):
    from specgui.space import zerogpu

    asked = []

    def lend(duration):
        return lambda work: lambda *given: asked.append(duration(*given)) or work(*given)

    monkeypatch.setattr(zerogpu.spaces, "GPU", lend)
    loader = Loader(ModelOptions(model=str(tiny)), report_nothing)
    generator = LocalGenerator(loader, zerogpu.ForkingExecutor(loader))
    for max_tokens in (8, 400, None):
        ask(generator, max_tokens=max_tokens, stop_token_ids=list(range(256)))
    assert asked == [16, 36, 60]
    for _ in range(2):  # once a reply has been timed, a quick model asks for less
        ask(generator, max_tokens=400, ban_eos_token=True)
    assert asked[-1] < asked[-2] == 36
    generator._executor._in_this_child.close()

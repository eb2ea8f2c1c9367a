"""The commands, as a user types them."""

import json
import re
import socket

import pytest
from support import ROOT, ask, specgui_command

from specgui import SpecguiError
from specgui.bench import prompts, runs
from specgui.cli.flags import read_flags, read_settings
from specgui.cli.main import build_parser
from specgui.settings import ModelOptions, Settings
from specgui.text import formats
from specgui.text.tokenizer import load_tokenizer


@pytest.mark.parametrize("source", ["flag", "stdin"])
def test_generate_prints_only_the_reply(tiny, generator, source):
    given = {"input": "\ufeffHello there"} if source == "stdin" else {}
    words = ["--prompt", "Hello there"] * (source == "flag")
    done = specgui_command("generate", "--model", tiny, "--seed", 1, "--max-tokens", 32, *words, **given)
    assert done.stdout == re.sub("\r\n?", "\n", ask(generator).text + "\n")
    assert re.search(r"tokens/s.* GB/s, peak memory", done.stderr) and re.search(r"Loaded .* in \d", done.stderr)


def test_a_terminal_that_cannot_show_the_reply_gets_question_marks(tiny):
    done = specgui_command(
        "generate", "--model", tiny, "--prompt", "Hi", "--seed", 1, env={"PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 0 and "?" in done.stdout


def test_profile_and_verbose(run, tiny, tiny_draft, tmp_path):
    shown = run(
        "generate",
        "--model",
        tiny,
        "--draft",
        tiny_draft,
        "--prompt",
        "Hi",
        "--max-tokens",
        9,
        "--top-k",
        7,
        "--verbose",
        "--profile",
        tmp_path / "trace.json",
    )
    assert '"top_k":7' in shown.err
    assert {"step", "draft", "target pass"} <= {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate --prompt=", "message is empty"),
        ("generate --prompt Hi --top-p 2", "top_p cannot be 2: it must be a number from 0 to 1"),
        ("generate --prompt Hi --preset nope", "no preset named 'nope'. Choose from: Balanced"),
        ("generate --prompt-file nowhere.txt", "Cannot read nowhere.txt"),
        ("export --output x --draft none", "--draft is not part of an exported model"),
        ("bench --output no/such/folder.jsonl", "Cannot write"),
    ],
)
def test_mistakes_end_in_one_sentence(run, words, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*words.split())


def test_a_port_in_use(run):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="is in use.*--port"):
        run("serve", "--port", taken.getsockname()[1])


def test_flags_win_over_variables_and_those_over_the_config(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(
        "Threads: '3'\ncontext: 100\nchunk-size: 9\ncompile: no\nspeculation: off\n", "utf-8-sig", newline="\r\n"
    )
    monkeypatch.setenv("SPECGUI_CONTEXT", "200")
    monkeypatch.setenv("SPECGUI_CHUNK_SIZE", "8")
    words = [
        "generate",
        "--config",
        str(config),
        "--chunk-size",
        "7",
        "--preset",
        "precise",
        "--min-p",
        "0.3",
        "--stop",
        "a",
        "--stop",
        "[b]",
        "--logit-bias",
        '"5": -1',
    ]
    arguments = build_parser().parse_args(words)
    options = read_flags(arguments, ModelOptions)
    assert (options.threads, options.context, options.chunk_size, options.compile) == (3, 200, 7, False)
    assert read_settings(arguments) == Settings(
        temperature=0.25, min_p=0.3, stop=["a", "[b]"], logit_bias={5: -1}, speculation="off"
    )
    config.write_text("treads: 3")
    with pytest.raises(SpecguiError, match="config.yaml: 'treads' is not a setting. Did you mean threads"):
        read_flags(arguments, ModelOptions)


def test_doctor_says_what_a_missing_piece_costs(run, monkeypatch, tmp_path):
    assert re.search(r"CPU kernels +(avx512|avx512bw|avx2|neon|portable)\n.*Memory +\d", run("doctor").out, re.DOTALL)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path))
    assert re.search(r"CPU kernels +none\n +! .*slower", run("doctor").out)


def test_bench_compares_three_modes_and_saves_its_results(run, tiny, tiny_draft, tmp_path, monkeypatch):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_DIR": tmp_path,
        "WANDB_ERROR_REPORTING": "false",
        "COLUMNS": 120,
    }.items():
        monkeypatch.setenv(name, str(value))
    done, timed = [], runs.timed
    monkeypatch.setattr(runs, "timed", lambda *arguments: done.append(timed(*arguments)) or done[-1])
    output = tmp_path / "results.jsonl"
    output.write_text("{}\n")
    flags = ["--repetitions", 2, "--max-tokens", 20, "--draft-tokens", 3, "--temperature", 0.8, "--show-replies"]
    outputs = ["--output", output, "--plot", tmp_path / "plot.png", "--wandb", "test"]
    shown = run("bench", "--model", tiny, "--draft", tiny_draft, "--prompt", "Hello", *flags, *outputs)
    _, result = map(json.loads, output.read_text().splitlines())
    assert list(result["modes"]) == ["speculative", "target only", "draft only"] and result["same_replies"]
    assert result["modes"]["speculative"]["tokens_per_pass"] > result["modes"]["target only"]["tokens_per_pass"] == 1
    assert len(done) == 9 and not any(one.stats[0].cached_tokens for one in done)
    assert (
        "The replies were the same." in shown.out
        and "prompt 2, draft only" in shown.out
        and "Benchmarking" in shown.err
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert b"speculative/tokens_per_second" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_bench_notices_replies_that_differ(run, tiny, tiny_draft):
    flags = ["--acceptance", "top_k", "--acceptance-k", 50, "--draft-tokens", 4, "--burn-in", 0]
    assert "DIFFERED" in run("bench", "--model", tiny, "--draft", tiny_draft, "--prompt", "Hello", *flags).out


def test_bench_compares_a_shared_prompt_with_unshared_caches(run, tiny, tmp_path):
    run(
        "bench",
        "--model",
        tiny,
        "--prompt-length",
        400,
        "--n",
        4,
        "--max-tokens",
        60,
        "--ban-eos-token",
        "--output",
        tmp_path / "out",
    )
    slots = {
        mode: figures["peak_slots"] for mode, figures in json.loads((tmp_path / "out").read_text())["modes"].items()
    }
    assert slots["one at a time"] <= slots["shared prompt"] < 1.5 * slots["one at a time"] < slots["unshared caches"]


def test_benchmark_prompts(tiny, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(
        '{"Prompt": "a"}\n\n{"turns": ["a", "b"]}\n"a"\n{"messages": [{"role": "user", "content": "a"}]}',
        "utf-8-sig",
        newline="\r\n",
    )
    assert prompts.read_chats(file) == [prompts.asking("a")] * 4
    for content, cause in {
        '"a"\n{': "line 2, is not JSON",
        '{"text": 1}': "line 1: It needs `prompt`",
        "": "no prompts",
    }.items():
        file.write_text(content)
        with pytest.raises(SpecguiError, match=cause):
            prompts.read_chats(file)
    chat_format = formats.load_format(formats.read_facts(tiny), load_tokenizer(tiny))
    assert 497 <= len(chat_format.encode(prompts.chat_of_length(500, chat_format))) <= 500


def test_requirements_list_the_projects_dependencies():
    declared = re.search(r"^dependencies = \[(.*?)^]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)[
        1
    ]
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert set(re.findall('"(.*)"', declared)) ^ set(listed) == {"torch>=2.8", "torch==2.13.0"}


def test_the_docs_list_every_setting_as_the_schema_has_it():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    for schema in (Settings, ModelOptions):
        for field in schema.describe().values():
            assert re.search(
                rf"^\| `{field.name}` \|.*{re.escape(f'| {field.allowed} | {field.help} |')}$", page, re.MULTILINE
            )

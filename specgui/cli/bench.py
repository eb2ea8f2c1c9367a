"""`specgui bench`."""

import argparse
import importlib.util
import json
import logging
import os
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path

from specgui.bench import output, prompts, runs
from specgui.cli.flags import read_flags, read_settings
from specgui.cli.terminal import ProgressLine
from specgui.errors import SpecguiError, how_to_install
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.runtime.sizing import LEAST_CONTEXT
from specgui.settings import ModelOptions, Settings

log = logging.getLogger(__name__)

RESULT_VERSION = 1
REPLY_TOKENS = 128


def run(arguments: argparse.Namespace) -> None:
    options = read_flags(arguments, ModelOptions)
    settings = read_settings(arguments, Settings(temperature=0, max_tokens=REPLY_TOKENS, seed=0))
    max_tokens = settings.max_tokens or REPLY_TOKENS  # a preset may name none
    settings = settings.changed(max_tokens=max_tokens)
    if settings.seed in (None, -1):  # the modes must draw alike to be compared
        settings = settings.changed(seed=0)
    _check_outputs(arguments)
    file = Path(arguments.prompts or prompts.BUILT_IN)
    chats = prompts.read_chats(file) if arguments.prompt is None else [prompts.asking(arguments.prompt)]
    if settings.n > 1:  # the unshared batch needs room for every copy of the prompt
        context = options.context or LEAST_CONTEXT
        each = arguments.prompt_length + max_tokens + 32 if arguments.prompt_length else context
        room = max(settings.n * each, context)
        options = options.changed(draft="none", cache_tokens=options.cache_tokens or room)
    progress = ProgressLine()
    loader = Loader(options, progress)
    if arguments.prompt_length:
        if arguments.prompt_length >= loader.context:
            raise SpecguiError(f"--prompt-length must be under the context of {loader.context}. Raise --context.")
        chats = [prompts.chat_of_length(arguments.prompt_length, loader.chat_format)]
    chats *= arguments.repetitions
    with ExitStack() as loaded:
        generator = loaded.enter_context(LocalGenerator(loader))
        for notice in generator.notices:
            log.warning("%s", notice)
        if settings.n > 1:
            done = runs.compare_sharing(generator, chats, settings, arguments.burn_in, progress)
        else:
            alone = loader.draft_alone()
            draft = loaded.enter_context(LocalGenerator(Loader(alone, progress))) if alone else None
            done = runs.compare_speculation(generator, draft, chats, settings, arguments.burn_in, progress)
    progress.clear()
    texts = {mode: [run.texts for run in its_runs] for mode, its_runs in done.items()}
    result = {
        "version": RESULT_VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "model": generator.model,
        "draft": generator.draft,
        "backend": generator.description,
        "settings": settings.model_dump(mode="json", exclude_defaults=True),
        "same_replies": texts[runs.SPECULATIVE] == texts[runs.TARGET] if settings.n == 1 else None,
        "modes": {mode: runs.summarize(its_runs) for mode, its_runs in done.items()},
    }
    for index in range(len(chats)) if arguments.show_replies else ():
        for mode in texts:
            print(f"--- prompt {index + 1}, {mode}", *texts[mode][index], sep="\n")
    output.print_result(result)
    _save(result, arguments)


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the runs, so that their time is not lost."""
    for flag, module in {"plot": "matplotlib", "wandb": "wandb"}.items():
        if getattr(arguments, flag) and not importlib.util.find_spec(module):
            raise SpecguiError(f"--{flag} needs {module}. {how_to_install(module)}")
    for path in map(Path, filter(None, (arguments.output, arguments.plot))):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SpecguiError(f"Cannot write {path}. Name a file in a folder that exists and can be written.")
    if arguments.plot and Path(arguments.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SpecguiError("--plot must name a .png, .svg or .pdf file.")


def _save(result: output.Result, arguments: argparse.Namespace) -> None:
    if arguments.output:
        with Path(arguments.output).open("a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
    if arguments.plot:
        output.draw_plot(result, Path(arguments.plot))
    if arguments.wandb:
        output.log_to_wandb(result, arguments.wandb)

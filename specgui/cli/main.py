"""The `specgui` command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from specgui import __version__
from specgui.cli.flags import add_flags, add_group
from specgui.errors import SpecguiError
from specgui.settings import ModelOptions, ServerOptions, Settings


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("specgui", description="Chat with an open language model, sped up by speculation.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag would break the scripts that used one.
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    add_flags(command("serve", "Serve the chat page and the API."), ModelOptions, ServerOptions, Settings)

    image: dict[str, Any] = {"metavar": "FILE", "action": "append", "default": []}
    image["help"] = "Show the model this picture, with the first message. Repeat it for more."
    generate = command("generate", "Print one reply. Progress and figures go to standard error.")
    source = generate.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="The message. Any text on standard input goes before it.")
    source.add_argument("--prompt-file", metavar="FILE", help="Read the message from this file.")
    generate.add_argument("--system-prompt", metavar="TEXT", default="", help="Instructions that come before it.")
    generate.add_argument("--image", **image)
    generate.add_argument("--raw", action="store_true", help="Continue the text, with no chat format.")
    generate.add_argument("--no-stream", action="store_true", help="Print the reply only when it is whole.")
    generate.add_argument("--json", action="store_true", help="Print the reply and its figures as the API would.")
    add_flags(generate, ModelOptions, Settings)

    chat = command("chat", "Chat in the terminal. /help lists its commands.")
    chat.add_argument("--system-prompt", metavar="TEXT", default="", help="Instructions that come before the chat.")
    chat.add_argument("--image", **image)
    add_flags(chat, ModelOptions, Settings)
    add_group(chat, "server", (field for name, field in ServerOptions.describe().items() if name.startswith("remote")))

    bench = command("bench", "Measure what speculation gains here. With --n, measure sharing a prompt instead.")
    source = bench.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="One message. The default is a small built-in set.")
    source.add_argument("--prompt-length", metavar="TOKENS", type=_at_least(32), help="A made-up message this long.")
    source.add_argument("--prompts", metavar="FILE.jsonl", help="A `prompt`, `turns` or `messages` on each line.")
    bench.add_argument(
        "--burn-in", metavar="RUNS", type=_at_least(0), default=1, help="Untimed runs first. Default: 1."
    )
    bench.add_argument("--repetitions", metavar="N", type=_at_least(1), default=1, help="Of each prompt. Default: 1.")
    bench.add_argument("--show-replies", action="store_true", help="Print the replies too.")
    bench.add_argument("--output", metavar="FILE.jsonl", help="Append the results to this file.")
    bench.add_argument("--plot", metavar="FILE.png", help="Draw the results (needs the `plot` extra).")
    bench.add_argument("--wandb", metavar="PROJECT", help="Log to Weights & Biases (needs the `wandb` extra).")
    add_flags(bench, ModelOptions, Settings)

    export = command("export", "Compile a model ahead of time, into a folder that --model and --draft accept.")
    export.add_argument("--output", metavar="DIR", required=True, help="A new folder.")
    add_flags(export, ModelOptions)

    space = command("space", "Write a folder that deploys as a Hugging Face Space, and print how to upload it.")
    space.add_argument("folder", metavar="DIR", help="A new folder.")
    space.add_argument("--hardware", choices=["cpu", "zerogpu"], default="cpu", help="Default: cpu.")
    add_flags(space, ModelOptions)

    _add_models(command("models", "List the models on disk and some to try; or find, download or remove one."))

    command("doctor", "Report devices, kernels, compilers and memory, and what each missing piece costs.")
    return parser


def _add_models(models: argparse.ArgumentParser) -> None:
    def add_shared(parser: argparse.ArgumentParser, default: str | None) -> None:
        parser.add_argument("--config", metavar="FILE.yaml", default=default, help="The file that `serve` is given.")
        parser.add_argument("--models-dir", metavar="DIR", default=default, help="A folder of models of your own.")

    add_shared(models, None)
    actions = models.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, text: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        add_shared(parser, argparse.SUPPRESS)  # a default here would replace a value given before the action
        return parser

    action("search", "Search Hugging Face by name.").add_argument("words", metavar="WORDS", nargs="+")
    action("quants", "List the GGUF files of a repository.").add_argument("name", metavar="REPO")
    action("pull", "Download a model, without loading it.").add_argument("name", metavar="NAME")
    remove = action("remove", "Delete a download and its quantized copies. Files of your own are kept.")
    remove.add_argument("name", metavar="NAME", help="As `specgui models` lists it.")
    remove.add_argument("--yes", action="store_true", help="Do not ask first.")


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more")
        return int(text)

    return read


def main(words: Sequence[str] | None = None) -> None:
    arguments = build_parser().parse_args(words)
    # Read by these libraries when they are imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    from specgui.cli.terminal import start_logging

    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply can hold characters that the terminal's encoding lacks
        # To a pipe or a file, Windows would write in a code page that has few of them.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="replace")
    try:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # started by torchrun
            os.environ["SPECGUI_TENSOR_PARALLEL"] = os.environ["WORLD_SIZE"]
            if os.environ["RANK"] != "0":
                return import_module("specgui.runtime.follower").main()
        import_module(f"specgui.cli.{arguments.command}").run(arguments)
    except SpecguiError as error:
        sys.exit(f"specgui: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)

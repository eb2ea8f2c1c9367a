"""`specgui chat`: a conversation in the terminal."""

import argparse
import logging
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from specgui.cli.flags import read_flags, read_settings
from specgui.cli.terminal import ProgressLine, describe_end
from specgui.errors import InputError, SpecguiError
from specgui.events import Finished, Progress, Text
from specgui.runtime.generator import Generator
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.settings import INTERACTIVE, ModelOptions, ServerOptions, Settings
from specgui.store.presets import Presets
from specgui.system.files import data_folder
from specgui.text.messages import Message

log = logging.getLogger(__name__)

COMMANDS = {
    "help": "List these commands.",
    "system [TEXT]": "Set the system prompt, or clear it.",
    "set NAME VALUE": "Change any setting. With no value, show it; with no name, show those that were changed.",
    "preset [NAME]": "Use a preset, or list them.",
    "speculative [on|off]": "Turn speculation on or off.",
    "gamma N": "Draft this many tokens in each pass; 0 sizes it by measurement.",
    "length N": "The longest reply, or none.",
    "debug [on|off]": "Colour each token by its origin: the draft's blue, lookup's orange.",
    "compare [on|off]": "Answer three times: with speculation, the model alone, and the draft alone.",
    "cache [on|off]": "Reuse the cache across turns.",
    "chat [on|off]": "Use the chat format; off continues raw text.",
    "clear": "Start a new conversation.",
    "quit": "Leave. So do /bye and Ctrl-D.",
}
COLOURS = {"draft": "\x1b[38;5;39m", "lookup": "\x1b[38;5;214m", "target": ""}
# A reply is text: it must not be able to move the cursor or retitle the window.
CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def run(arguments: argparse.Namespace) -> None:
    loader = Loader(read_flags(arguments, ModelOptions), ProgressLine(), defers_draft=True)
    settings = read_settings(arguments)
    presets = Presets(data_folder(read_flags(arguments, ServerOptions).data_dir))
    with ExitStack() as loaded:
        chat = TerminalChat(loader, loaded, settings, presets, arguments.system_prompt)
        read = _line_reader()
        log.info("Type a message, or /help. Ctrl-C stops a reply.")
        while True:
            try:
                if not chat.handle(read()):
                    return
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            except SpecguiError as error:
                log.error("%s", error)


def _line_reader() -> Callable[[], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter

    words = [f"/{usage.split()[0]}" for usage in COMMANDS] + [f"/set {name}" for name in Settings.describe()]
    session: PromptSession[str] = PromptSession("> ", completer=WordCompleter(words, sentence=True))
    return lambda: session.prompt(complete_while_typing=False)


class TerminalChat:
    def __init__(self, loader: Loader, loaded: ExitStack, settings: Settings, presets: Presets, system: str) -> None:
        self._loader, self._loaded, self._presets = loader, loaded, presets
        self._generator = loaded.enter_context(LocalGenerator(loader))
        self._draft: Generator | None = None
        self._defaults = INTERACTIVE.over(self._generator.defaults)
        self._settings, self._system = settings.over(self._defaults), system
        self._turns: list[Message] = []
        self._modes = {"debug": False, "compare": False, "chat": True}
        for notice in self._generator.notices:
            log.warning("%s", notice)

    def handle(self, line: str) -> bool:
        """False means that the user has left. A message that starts with a slash is typed with two."""
        if line.startswith("/") and not line.startswith("//"):
            name, _, rest = line[1:].strip().partition(" ")
            if name.lower() in ("quit", "bye"):
                return False
            log.info("%s", self._command(name.lower(), rest.strip()))
        elif line.strip():
            self._answer(line.removeprefix("/"))
        return True

    def _command(self, name: str, rest: str) -> str:
        match name:
            case "help":
                return "\n".join(f"/{usage:<22}{text}" for usage, text in COMMANDS.items())
            case "system":
                self._system = rest
                return "The system prompt is set." if rest else "The system prompt is cleared."
            case "set":
                setting, _, value = rest.partition(" ")
                return self._set(setting.lower().replace("-", "_"), value.strip())
            case "gamma" | "length":
                return self._set("draft_tokens" if name == "gamma" else "max_tokens", rest)
            case "preset" if not rest:
                return f"The presets are: {', '.join(self._presets.names())}."
            case "preset":
                preset = self._presets.load(rest)
                self._settings = preset.settings.over(self._defaults)
                return " ".join([self._set("", ""), *preset.notices])
            case "speculative":
                is_on = _switched(rest, self._settings.speculation != "off")
                return self._set("speculation", "auto" if is_on else "off")
            case "cache":
                return self._set("cache_prompt", str(_switched(rest, self._settings.cache_prompt)))
            case "debug" | "compare" | "chat":
                self._modes[name] = _switched(rest, self._modes[name])
                return f"{name} is {'on' if self._modes[name] else 'off'}."
            case "clear":
                self._turns = []
                return "This is a new conversation."
        raise InputError(f"There is no command /{name[:40]}. /help lists them.")

    def _set(self, name: str, value: str) -> str:
        if not name:
            changed = ", ".join(f"{key} = {value}" for key, value in self._settings.beyond(self._defaults).items())
            return changed or "All settings are at their defaults."
        if value or name not in Settings.describe():
            self._settings = self._settings.changed(**Settings.tidied({name: value}))
        return f"{name} = {getattr(self._settings, name)}"

    def _answer(self, text: str) -> None:
        turns = [*self._turns, Message.of("user", text)]
        reply = (
            self._compare(turns) if self._modes["compare"] else self._write(self._generator, turns, self._settings)[0]
        )
        self._turns = [*turns, Message.of("assistant", reply)]

    def _compare(self, turns: list[Message]) -> str:
        plain = self._settings.seeded().changed(speculation="off", cache_prompt=False, n=1)
        mode = "auto" if self._settings.speculation == "off" else self._settings.speculation
        runs = [("speculative", self._generator, plain.changed(speculation=mode)), ("target", self._generator, plain)]
        if self._generator.draft and (alone := self._loader.draft_alone()):
            self._draft = self._draft or self._loaded.enter_context(LocalGenerator(Loader(alone, ProgressLine())))
            runs.append(("draft", self._draft, plain))
        results = []
        for label, generator, settings in runs:
            log.info("--- %s", label)
            results.append(self._write(generator, turns, settings))
            if results[-1][1].reason == "cancelled":
                return results[0][0]
        (text, fast), (plain_text, slow) = results[:2]
        ratio = fast.stats.tokens_per_second / (slow.stats.tokens_per_second or float("nan"))
        verdict = "match" if text == plain_text else "differ"
        log.info("Speculation ran at %.2f× the speed, and the texts %s.", ratio, verdict)
        return text

    def _write(self, generator: Generator, turns: list[Message], settings: Settings) -> tuple[str, Finished]:
        """Streams the first sample, which the conversation goes on with. Any others follow it."""
        cancel, progress, texts, ends = threading.Event(), ProgressLine(), [""] * settings.n, {}
        if self._modes["chat"]:
            events = generator.chat([Message.of("system", self._system), *turns], settings, cancel=cancel)
        else:
            events = generator.complete("".join(turn.text for turn in turns), settings, cancel=cancel)
        usual = signal.signal(signal.SIGINT, lambda *_: cancel.set())
        try:
            with closing(events):
                for event in events:
                    if isinstance(event, Progress):
                        progress("Reading the prompt", event.computed / event.total)
                    elif isinstance(event, Finished):
                        ends[event.sample] = event
                    else:
                        if not any(texts):
                            progress.clear()
                        texts[event.sample] += event.text
                        print("" if event.sample else self._shown(event), end="", flush=True)
        finally:
            signal.signal(signal.SIGINT, usual)
        print("".join(f"\n\n---\n\n{text.translate(CONTROLS)}" for text in texts[1:]), flush=True)
        log.info("%s%s", "Stopped. " if ends[0].reason == "cancelled" else "", describe_end(ends[0]))
        return texts[0], ends[0]

    def _shown(self, event: Text) -> str:
        if not self._modes["debug"]:
            return event.text.translate(CONTROLS)
        pieces = ((token.origin, token.spelling.decode(errors="backslashreplace")) for token in event.tokens)
        return "".join(f"{COLOURS[origin]}{piece.translate(CONTROLS)}\x1b[0m" for origin, piece in pieces)


def _switched(word: str, now: bool) -> bool:
    if word.lower() not in ("", "on", "off"):
        raise InputError(f"Say on or off, not {word[:40]!r}.")
    return word.lower() == "on" if word else not now

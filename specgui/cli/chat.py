"""`specgui chat`: a conversation in the terminal."""

import argparse
import logging
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from specgui.cli.flags import read_flags, read_settings
from specgui.cli.printing import CONTROLS, MarkdownPrinter, OriginPrinter, Printer, as_lines
from specgui.cli.terminal import ProgressLine, describe_end
from specgui.errors import InputError, SpecguiError
from specgui.events import Finished, Progress, Text
from specgui.retrieval.counting import count_picture, count_text
from specgui.retrieval.fitting import fit_files
from specgui.retrieval.larger_context import context_to_offer
from specgui.retrieval.selection import as_given, describe_excerpt, describe_turns, places_of
from specgui.retrieval.showing import describe_shown, require_sight
from specgui.runtime.generator import Generator
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.serving.remote import NOT_OURS, Remote
from specgui.settings import INTERACTIVE, ModelOptions, ServerOptions, Settings
from specgui.store import exchange
from specgui.store.attachments import MOST_FILES, read_attachment, read_picture
from specgui.store.presets import Presets
from specgui.store.records import Attachment, Selection, StoredMessage
from specgui.system.files import data_folder
from specgui.text.messages import Message, clean
from specgui.text.picture_format import pictures_in, without_pictures

log = logging.getLogger(__name__)

COMMANDS = {
    "help": "List these commands.",
    "system [TEXT]": "Set the system prompt, or clear it.",
    "set NAME VALUE": "Change any setting. With no value, show it; with no name, show those that were changed.",
    "preset [NAME]": "Use a preset, or list them.",
    "speculative [on|off]": "Turn speculation on or off.",
    "gamma N": "Draft this many tokens in each pass; 0 sizes it by measurement.",
    "length N": "The longest reply, or none.",
    "debug [on|off]": "Colour each token by its origin: the draft's blue, lookup's orange, a format's green.",
    "compare [on|off]": "Answer three times: with speculation, the model alone, and the draft alone.",
    "cache [on|off]": "Reuse the cache across turns.",
    "chat [on|off]": "Use the chat format; off continues raw text.",
    "think [on|off]": "Turn the model's thinking on or off.",
    "markdown [on|off]": "Draw Markdown; off shows the text as it was written.",
    "attach FILE": "Attach a document or a picture to your next message. With no file, take back those that wait.",
    "retry": "Answer the last message again.",
    "save FILE": "Save the conversation, as JSON that the page can import, or as .md.",
    "load FILE": "Go on with a conversation that was saved, or that the page could import.",
    "clear": "Start a new conversation.",
    "quit": "Leave. So do /bye and Ctrl-D.",
}


def run(arguments: argparse.Namespace) -> None:
    options, server = read_flags(arguments, ModelOptions), read_flags(arguments, ServerOptions)
    settings, presets = read_settings(arguments), Presets(data_folder(server.data_dir))
    pictures = [read_picture(_path(name)) for name in arguments.image]  # before the load, which a slip would waste
    if server.remote:
        source: Loader | Generator = Remote(server.remote, server.remote_key, server.remote_timeout).open(options.model)
    else:
        source = Loader(options, ProgressLine(), defers_draft=True)
    with ExitStack() as loaded:
        chat = TerminalChat(source, loaded, settings, presets, arguments.system_prompt)
        for picture in pictures:
            log.info("%s", chat.attach(picture).translate(CONTROLS))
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
    def __init__(
        self, source: Loader | Generator, loaded: ExitStack, settings: Settings, presets: Presets, system: str
    ) -> None:
        self._loader, self._loaded, self._presets = source if isinstance(source, Loader) else None, loaded, presets
        self._generator = loaded.enter_context(LocalGenerator(source) if isinstance(source, Loader) else source)
        self._saved: dict[Path, list[Message]] = {}  # what each file that this chat wrote holds
        self._draft: Generator | None = None
        self._defaults = INTERACTIVE.over(self._generator.defaults)
        self._settings, self._system = settings.over(self._defaults), system
        self._turns: list[StoredMessage] = []
        self._files: list[Attachment] = []  # for the next message
        self._modes = {"debug": False, "compare": False, "chat": True, "markdown": True}
        for notice in self._generator.notices:
            log.warning("%s", notice)

    def handle(self, line: str) -> bool:
        """False means that the user has left. A message that starts with a slash is typed with two."""
        if line.startswith("/") and not line.startswith("//"):
            name, _, rest = line[1:].strip().partition(" ")
            if name.lower() in ("quit", "bye"):
                return False
            if name.lower() == "retry":
                self._retry()
            else:
                log.info("%s", self._command(name.lower(), rest.strip()).translate(CONTROLS))
        elif line.strip():
            asked = StoredMessage(role="user", content=clean(line.removeprefix("/")), attachments=self._files)
            asked.parent = self._turns[-1].id if self._turns else None
            self._answer([*self._turns, asked])
            self._files = []
        return True

    def attach(self, file: Attachment) -> str:
        generator = self._generator
        if len(self._files) >= MOST_FILES:
            raise InputError(f"A message takes {MOST_FILES} files at most. Send it, and attach the rest to the next.")
        require_sight([file], generator)
        seen = file.model_copy(update={"pictures": []}) if generator.why_blind else file
        tokens = count_text(generator, file.text) + sum(count_picture(generator, p.picture) for p in seen.pictures)
        self._files.append(file)
        return (
            f"Attached to your next message: {seen.label}, {'about ' * (not generator.shows_tokens)}{tokens:,} tokens."
        )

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
                self._system = preset.system_prompt or self._system
                return " ".join([self._set("", ""), *preset.notices])
            case "speculative":
                is_on = _switched(rest, self._settings.speculation != "off")
                return self._set("speculation", "auto" if is_on else "off")
            case "cache":
                return self._set("cache_prompt", str(_switched(rest, self._settings.cache_prompt)))
            case "think":
                effort, habit = self._settings.reasoning_effort, self._generator.thinks_by_default
                is_on = _switched(rest, habit is not False if effort == "auto" else effort != "none")
                return self._set("reasoning_effort", ("medium" if habit is False else "auto") if is_on else "none")
            case "attach":
                return self._attach(rest)
            case "save":
                return self._save(_path(rest))
            case "load":
                return self._load(_path(rest))
            case "debug" | "compare" | "chat" | "markdown":
                self._modes[name] = _switched(rest, self._modes[name])
                return f"{name} is {'on' if self._modes[name] else 'off'}."
            case "clear":
                self._turns, self._files = [], []
                return "This is a new conversation."
        raise InputError(f"There is no command /{name[:40]}. /help lists them.")

    def _set(self, name: str, value: str) -> str:
        if not name:
            changed = ", ".join(f"{key} = {value}" for key, value in self._settings.beyond(self._defaults).items())
            return changed or "All settings are at their defaults."
        if value or name not in Settings.describe():
            self._settings = self._settings.changed(**Settings.tidied({name: value}))
        return f"{name} = {getattr(self._settings, name)}"

    def _attach(self, name: str) -> str:
        if not name:
            self._files = []
            return "No file is waiting now. Name one after the command to attach it."
        return self.attach(read_attachment(_path(name)))

    def _save(self, path: Path) -> str:
        saved, turns = self._saved.get(path), [turn.message for turn in self._turns]
        # A file is written over only by a conversation that continues the one in it.
        if path.exists() and (saved is None or saved != turns[: len(saved)]):
            raise InputError(f"{path} exists already, and was left as it is. Choose another name.")
        if not self._turns:
            raise InputError("There is nothing to save yet. Send a message first.")
        whole = exchange.around(self._turns, self._system, settings=self._settings.beyond(self._defaults))
        write = exchange.to_markdown if path.suffix.lower() == ".md" else exchange.to_json
        try:
            path.write_text(clean(write(*whole)), "utf-8")
        except OSError as error:
            raise SpecguiError(f"Cannot write {path} ({error.strerror}). Choose another place.") from error
        self._saved[path] = turns
        return f"Saved to {path}."

    def _load(self, path: Path) -> str:
        *others, (conversation, messages) = exchange.read_import(path)
        self._settings = Settings.parse(conversation.settings).over(self._defaults)
        self._system, self._turns = conversation.system_prompt, exchange.showing(conversation, messages)
        which = f", from the last of {len(others) + 1} conversations" if others else ""
        return f"Loaded {len(self._turns)} messages{which}. {self._set('', '')}"

    def _retry(self) -> None:
        asked = [index for index, turn in enumerate(self._turns) if turn.role == "user"]
        if not asked:
            raise InputError("There is nothing to retry yet. Send a message first.")
        self._answer(self._turns[: asked[-1] + 1])

    def _answer(self, path: list[StoredMessage]) -> None:
        longest = self._loader.longest_context if self._loader else 0
        if selection := fit_files(path, self._for_model, self._generator, self._settings, longest):
            log.info("%s", self._describe(selection, longest).translate(CONTROLS))
        turns, is_compared = self._for_model(as_given(path, selection)), self._modes["compare"]
        whole = self._compare(turns) if is_compared else self._write(self._generator, turns, self._settings)[0]
        reply = Message.written(whole)
        reply = replace(reply, tool_calls=tuple(call for call in reply.tool_calls if call.parsed() is not None))
        self._turns = [*path, StoredMessage.of(reply, path[-1].id)]

    def _for_model(self, path: Sequence[StoredMessage]) -> list[Message]:
        return [Message.of("system", self._system), *(turn.message for turn in path)]

    def _describe(self, selection: Selection, longest: int) -> str:
        lines = [
            f"{describe_excerpt(excerpt)} Given: {places_of(excerpt) or 'none'}." for excerpt in selection.excerpts
        ]
        if context := context_to_offer(selection.context_needed, self._generator.context, longest):
            lines.append(f"To have it all read, start with --context {context}.")
        return "\n".join(lines + describe_shown(selection.shown) + describe_turns(selection))

    def _compare(self, turns: list[Message]) -> Text:
        if self._generator.lacks("speculation"):
            raise InputError(f"{NOT_OURS}, so its speculation cannot be turned off. Say /compare off.")
        plain = self._settings.seeded().changed(speculation="off", cache_prompt=False, n=1)
        mode = "auto" if self._settings.speculation == "off" else self._settings.speculation
        runs = [("speculative", self._generator, plain.changed(speculation=mode)), ("target", self._generator, plain)]
        if self._generator.draft and self._loader and (alone := self._loader.draft_alone()):
            self._draft = self._draft or self._loaded.enter_context(LocalGenerator(Loader(alone, ProgressLine())))
            runs.append(("draft", self._draft, plain))
        results = []
        for label, generator, settings in runs:
            log.info("--- %s", label)
            results.append(self._write(generator, without_pictures(turns) if generator.why_blind else turns, settings))
            if results[-1][1].reason == "cancelled":
                return results[0][0]
        (reply, fast), (plain_reply, slow) = results[:2]
        ratio = fast.stats.tokens_per_second / (slow.stats.tokens_per_second or float("nan"))
        verdict = "match" if reply.all_text == plain_reply.all_text else "differ"
        log.info("Speculation ran at %.2f× the speed, and the texts %s.", ratio, verdict)
        return reply

    def _write(self, generator: Generator, turns: list[Message], settings: Settings) -> tuple[Text, Finished]:
        """Streams the first sample, which the conversation goes on with. Any others follow it."""
        cancel, progress, printer = threading.Event(), ProgressLine(), self._printer(generator, settings)
        texts, ends = [list[Text]() for _ in range(settings.n)], {}
        if self._modes["chat"]:
            events = generator.chat(turns, settings, cancel=cancel)
        elif pictures_in(turns):
            raise InputError("A picture needs the chat format. Say /chat on, or /clear.")
        else:
            events = generator.complete("".join(turn.text for turn in turns[1:]), settings, cancel=cancel)
        usual = signal.signal(signal.SIGINT, lambda *_: cancel.set())
        try:
            with closing(events), closing(printer):
                for event in events:
                    if isinstance(event, Progress):
                        progress.follow_prompt(event)
                    elif isinstance(event, Finished):
                        ends[event.sample] = event
                    else:
                        if not any(texts):
                            progress.clear()
                        texts[event.sample].append(event)
                        if not event.sample:
                            printer.add(event)
        finally:
            signal.signal(signal.SIGINT, usual)
        for parts in texts[1:]:
            print(f"\n---\n\n{as_lines(Text.joined(parts)).translate(CONTROLS)}", flush=True)
        log.info("%s%s", "Stopped. " if ends[0].reason == "cancelled" else "", describe_end(ends[0]))
        return Text.joined(texts[0]), ends[0]

    def _printer(self, generator: Generator, settings: Settings) -> Printer:
        if self._modes["debug"] and not generator.lacks("speculation"):
            return OriginPrinter()
        is_prose = self._modes["markdown"] and self._modes["chat"] and not settings.formats
        return MarkdownPrinter() if is_prose and sys.stdout.isatty() else Printer()


def _path(name: str) -> Path:
    if not name:
        raise InputError("Name a file after the command.")
    return Path(name.strip("'\"")).expanduser()


def _switched(word: str, now: bool) -> bool:
    if word.lower() not in ("", "on", "off"):
        raise InputError(f"Say on or off, not {word[:40]!r}.")
    return word.lower() == "on" if word else not now

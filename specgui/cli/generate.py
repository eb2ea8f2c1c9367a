"""`specgui generate`: one reply on standard output."""

import argparse
import json
import logging
import sys
from pathlib import Path

from specgui.api.wire import Completion
from specgui.cli.flags import read_flags, read_settings
from specgui.cli.piped import PipedInput
from specgui.cli.printing import Printer, as_lines
from specgui.cli.terminal import ProgressLine, describe_end
from specgui.errors import InputError
from specgui.events import Finished, Progress, Text
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.settings import INTERACTIVE, ModelOptions
from specgui.store.attachments import read_picture
from specgui.system.files import decode_text, read_text
from specgui.text.messages import Message

log = logging.getLogger(__name__)

LARGEST_PROMPT = 8 << 20


def run(arguments: argparse.Namespace) -> None:
    options, settings = read_flags(arguments, ModelOptions), read_settings(arguments).over(INTERACTIVE)
    if arguments.image and arguments.raw:
        raise InputError("A picture needs the chat format. Leave --raw or --image out.")
    pictures = [read_picture(Path(name).expanduser()).pictures[0].picture for name in arguments.image]
    prompt = read_text(Path(arguments.prompt_file), LARGEST_PROMPT) if arguments.prompt_file else arguments.prompt
    piped = None if prompt is None else PipedInput(LARGEST_PROMPT)
    if not (prompt and prompt.strip()):
        prompt, piped = _with_piped(piped, "") if piped else _standard_input(), None
    if not (prompt.strip() or pictures):
        raise InputError("The message is empty. Give one with --prompt, --prompt-file or on standard input.")
    progress = ProgressLine()
    streams = settings.n == 1 and not (arguments.no_stream or arguments.json)
    with LocalGenerator(Loader(options, progress)) as generator:
        for notice in generator.notices:
            log.warning("%s", notice)
        if piped:  # only now, so that a writer has had the time of the load
            prompt = _with_piped(piped, prompt)
        messages = [Message.of("system", arguments.system_prompt), Message("user", (*pictures, prompt))]
        events = generator.complete(prompt, settings) if arguments.raw else generator.chat(messages, settings)
        completion, printer = Completion(generator.model, settings, not arguments.raw), Printer(is_safe=False)
        texts, ends = [list[Text]() for _ in range(settings.n)], []
        for event in events:
            completion.add(event)
            if isinstance(event, Progress):
                progress.follow_prompt(event)
            elif isinstance(event, Finished):
                ends.append(event)
            elif isinstance(event, Text):
                if not any(texts):
                    progress.clear()
                texts[event.sample].append(event)
                if streams:
                    printer.add(event)
    if streams:
        printer.close()
    else:
        replies = "\n\n---\n\n".join(as_lines(Text.joined(parts)) for parts in texts)
        print(json.dumps(completion.whole()) if arguments.json else replies, flush=True)
    for end in ends:
        log.info("%s", describe_end(end))


def _standard_input() -> str:
    if sys.stdin.isatty():
        return ""
    return decode_text(sys.stdin.buffer.read(LARGEST_PROMPT + 1), "Standard input", LARGEST_PROMPT)


def _with_piped(piped: PipedInput, prompt: str) -> str:
    """The document first, and then what is asked about it."""
    if (data := piped.collect()) is None:
        log.warning("Standard input is open, but nothing has come on it, so only the prompt is used.")
    text = decode_text(data or b"", "Standard input", LARGEST_PROMPT)
    if not (text.strip() and prompt):
        return prompt or text
    return text.rstrip("\n") + "\n\n" + prompt

"""Chat formats over real and made-up tokenizers."""

import importlib.util
import shutil
from pathlib import Path

from tiny_models import save_tokenizer

from specgui.text import formats
from specgui.text.tokenizer import load_tokenizer


def folder_with(factory, package, file):
    folder = factory.mktemp("misleading-name-llama-2")
    shutil.copy(Path(importlib.util.find_spec(package).submodule_search_locations[0], file), folder / "tokenizer.model")
    return folder


def format_of(folder):
    return formats.load_format(formats.read_facts(folder), load_tokenizer(folder))


def templated(folder, template):
    save_tokenizer(folder, template=template)
    return format_of(folder)


def spelled(chat_format, ids):
    tokenizer = chat_format.tokenizer
    return b"".join(tokenizer.special_names.get(token) or tokenizer.piece(token) for token in ids).decode()

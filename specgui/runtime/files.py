"""A model or a draft head, as far as it is known without its weights."""

from dataclasses import dataclass
from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.formats.stored import Stored
from specgui.model.heads.base import DraftHead
from specgui.speculation.translation import Vocabulary
from specgui.text import formats, gguf_tokenizer
from specgui.text.tokenizer import Tokenizer, load_tokenizer

SIBLING, STRANGER = "same tokenizer", "another tokenizer"  # kinds of draft model


@dataclass(frozen=True)
class Files:
    name: str
    stored: Stored
    config: ModelConfig
    tokenizer: Tokenizer
    facts: formats.ChatFacts

    @classmethod
    def read(cls, name: str, stored: Stored, config: ModelConfig, tokenizer_place: Path | None = None) -> "Files":
        gguf = stored.gguf.metadata if stored.format == "GGUF" else None
        if gguf and not tokenizer_place:
            tokenizer = gguf_tokenizer.read_tokenizer(gguf, name)
        else:
            tokenizer = load_tokenizer(tokenizer_place or stored.folder)
        facts = gguf_tokenizer.read_facts(gguf, tokenizer) if gguf else formats.read_facts(stored.folder)
        if tokenizer_place:
            beside = formats.read_facts(tokenizer_place if tokenizer_place.is_dir() else tokenizer_place.parent)
            ends = facts.end_ids | beside.end_ids
            facts = (facts if facts.template else beside)._replace(names=beside.names | facts.names, end_ids=ends)
        # A model may pad its vocabulary, but not by much; a tokenizer may have special tokens to spare.
        if any(tokenizer.pieces[config.vocabulary :]) or len(tokenizer.pieces) < 0.9 * config.vocabulary - 64:
            raise SpecguiError(
                f"The tokenizer has {len(tokenizer.pieces):,} tokens, but {name} has {config.vocabulary:,}. "
                "Put the model's own tokenizer in its folder, or name it with --tokenizer."
            )
        return cls(name, stored, config, tokenizer, facts)

    def vocabulary(self, chat_format: formats.ChatFormat) -> Vocabulary:
        tokenizer, size = self.tokenizer, self.config.vocabulary
        ends = [*sorted(chat_format.ends, reverse=True), *sorted(formats.end_tokens(self.facts, chat_format))]
        texts = list(map(tokenizer.piece, range(size)))
        return Vocabulary(texts, tokenizer.ids, tokenizer.encode_bytes, [token for token in ends if token < size])


@dataclass(frozen=True)
class HeadFiles:
    name: str
    stored: Stored
    head: DraftHead

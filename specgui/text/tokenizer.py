"""SentencePiece, tiktoken and tokenizer.json, behind one interface."""

import base64
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.files import read_text

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By offset from the last rank; the rest of the 256 are reserved.
LLAMA3_SPECIALS = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
}


class Tokenizer(ABC):
    """Text is always text: a special token gets into a prompt only by its id."""

    pieces: list[bytes]  # each token's text; empty for a special token
    specials: dict[str, int]
    bos: int | None = None  # set only if a raw prompt starts with it
    ends: frozenset[int] = frozenset()
    adds_space = False  # whether encoding puts a space before the text

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Text, with special tokens between."""
        return [token for part in parts for token in ([part] if isinstance(part, int) else self.encode(part))]

    def encode_spelled(self, text: str) -> list[int]:
        """Here, and only here, a special token's spelling stands for the token."""
        parts = enumerate(self.special_pattern.split(text))
        return self.encode_parts(self.specials[part] if index % 2 else part for index, part in parts)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.specials, key=len, reverse=True))) or '(?!)'})")

    def piece(self, token: int) -> bytes:
        """A model's vocabulary may be padded past the tokenizer's."""
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def spelling(self, token: int) -> bytes:
        """What a token is called: its text, or a special token's name."""
        return self.special_names.get(token) or self.piece(token)

    def containing(self, texts: Sequence[str]) -> frozenset[int]:
        """The tokens whose text holds one of these, and the special tokens that one of these names."""
        pattern = re.compile(b"|".join(re.escape(text.encode(errors="replace")) for text in texts) or b"(?!)")
        named = (self.specials[text] for text in texts if text in self.specials)
        return frozenset(token for token, piece in enumerate(self.pieces) if pattern.search(piece)).union(named)

    @cached_property
    def special_names(self) -> dict[int, bytes]:
        return {token: name.encode() for name, token in self.specials.items()}

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, serialized: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        model = self._model = SentencePieceProcessor(model_proto=serialized)
        names = [model.id_to_piece(token) for token in range(model.vocab_size())]
        self.specials = {name: i for i, name in enumerate(names) if model.is_control(i) or model.is_unknown(i)}
        self.pieces = [b"" if name in self.specials else _sentencepiece_bytes(name) for name in names]
        self.bos = model.bos_id() if model.bos_id() >= 0 else None
        self.ends = frozenset({model.eos_id()} - {-1})
        self.adds_space = self.pieces[self.encode("a")[0]].startswith(b" ")

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)


class TiktokenTokenizer(Tokenizer):
    """Llama 3's tokenizer.model: a line for each token, in base64, with its rank."""

    def __init__(self, path: Path) -> None:
        from tiktoken import Encoding

        lines = (line.split() for line in read_text(path, 64 << 20).splitlines() if line.strip())
        ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("tokens are missing")
        self._encoding = Encoding(path.name, pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
        self.pieces = sorted(ranks, key=ranks.__getitem__) + [b""] * 256
        self.specials = {f"<|{name}|>": len(ranks) + offset for offset, name in LLAMA3_SPECIALS.items()}
        self.bos = len(ranks)
        self.ends = frozenset({len(ranks) + 1})

    def encode(self, text: str) -> list[int]:
        # Meta's encoder cuts very long runs too: tiktoken's pattern overflows its stack on them.
        runs = (
            run.start() + cut for run in re.finditer(r"\s+|\S+", text) for cut in range(25_000, len(run[0]), 25_000)
        )
        cuts = [0, *runs, len(text)]
        return [
            token for a, b in zip(cuts, cuts[1:], strict=False) for token in self._encoding.encode_ordinary(text[a:b])
        ]


class JsonTokenizer(Tokenizer):
    def __init__(self, model: Any) -> None:
        """`model` is a `tokenizers.Tokenizer`."""
        import tokenizers

        self._model = model
        model.no_truncation()
        model.no_padding()
        added = model.get_added_tokens_decoder()
        self.specials = {token.content: index for index, token in added.items() if token.special}
        byte_level = "ByteLevel" in json.dumps(json.loads(model.decoder.__getstate__()) if model.decoder else None)
        to_bytes = _ByteLevel() if byte_level else _sentencepiece_bytes
        names = {index: name for name, index in model.get_vocab().items()}
        self.pieces = [to_bytes(names.get(index, "")) for index in range(max(names) + 1)]
        for index, token in added.items():
            self.pieces[index] = b"" if token.special else token.content.encode()
        opening = model.encode("a").ids[0]
        self.bos = opening if opening in self.specials.values() else None
        # Special tokens' own spellings become plain text. Each gets a secret spelling instead, so
        # that a whole prompt is still encoded in one piece, with the file's rules for white space.
        model.encode_special_tokens = True
        secret = secrets.token_hex(8)
        self._aliases = {index: f"<{secret}:{index}>" for index in self.specials.values()}
        model.add_tokens(
            [
                tokenizers.AddedToken(
                    alias, lstrip=added[i].lstrip, rstrip=added[i].rstrip, normalized=added[i].normalized
                )
                for i, alias in self._aliases.items()
            ]
        )
        self._real_ids = {model.token_to_id(alias): index for index, alias in self._aliases.items()}
        self.adds_space = b"".join(map(self.piece, self.encode("a"))).startswith(b" ")

    def encode(self, text: str) -> list[int]:
        return self.encode_parts([text])

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        text = "".join(self._aliases[part] if isinstance(part, int) else part for part in parts)
        # The batch call is the one that lets other threads run meanwhile.
        ids = self._model.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._real_ids.get(token, token) for token in ids]


class _ByteLevel:
    """Undoes GPT-2's spelling of bytes: printable ones stand for themselves, the rest follow U+00FF."""

    def __init__(self) -> None:
        unprintable = [*range(33), *range(127, 161), 173]
        self._table = {256 + place: byte for place, byte in enumerate(unprintable)}

    def __call__(self, name: str) -> bytes:
        return name.translate(self._table).encode("latin-1", errors="replace")


def load_tokenizer(place: Path) -> Tokenizer:
    """From its file, or from the folder that has it."""
    files = [place / "tokenizer.json", place / "tokenizer.model"] if place.is_dir() else [place]
    if not (path := next((file for file in files if file.is_file()), None)):
        raise SpecguiError(f"{place} has no tokenizer.json or tokenizer.model. Name the model's with --tokenizer.")
    try:
        if path.suffix.lower() == ".json":
            import tokenizers

            return JsonTokenizer(tokenizers.Tokenizer.from_str(read_text(path, 256 << 20)))
        with path.open("rb") as file:
            is_ranks = re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ 0\r?\n", file.read(64))
        return TiktokenTokenizer(path) if is_ranks else SentencePieceTokenizer(path.read_bytes())
    except SpecguiError:
        raise
    except Exception as error:  # tokenizers raises plain Exceptions
        raise SpecguiError(f"{path} is damaged or not a tokenizer ({str(error)[:200]}). Download it again.") from error


def mismatch(target: Sequence[bytes], draft: Sequence[bytes], stride: int = 1) -> str | None:
    """Why a draft with these pieces cannot guess for the target, or None if it can. Special tokens may differ.

    With a `stride`, the pieces are samples at that interval.
    """
    for index, (ours, theirs) in enumerate(zip(target, draft, strict=False)):
        if ours != theirs and ours and theirs:
            there, here = theirs.decode(errors="replace"), ours.decode(errors="replace")
            return f"token {index * stride} is {there!r} there, and {here!r} in the model"
    sizes = len(target) * stride, len(draft) * stride
    return f"it has {sizes[1]:,} tokens, and the model has {sizes[0]:,}" if min(sizes) < 0.95 * max(sizes) else None

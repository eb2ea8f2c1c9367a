"""SentencePiece, tiktoken and tokenizer.json, behind one interface."""

import base64
import json
import os
import re
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.system.files import read_bytes, read_text
from specgui.text.added_tokens import MARKER, Added, Additions, read_additions

# The library takes hundreds of bytes for each token, so texts of more characters than this take turns.
LONG_TEXT = 100_000
BROKEN_CHARACTERS = re.compile("([\udc80-\udcff]+)")  # as the surrogateescape handler shows them
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# They follow the last rank, under Meta's names.
LLAMA3_SPECIALS = (
    *"begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id".split(),
    *"step_id start_header_id end_header_id eom_id eot_id python_tag image".split(),
    *(f"reserved_special_token_{number}" for number in range(2, 246)),
)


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
        return self.encode_parts(self.spelled_parts(text))

    def encode_within(self, parts: Iterable[str | int]) -> list[int]:
        """Like `encode_parts`, for the middle of a longer text."""
        return [t for part in parts for t in ([part] if isinstance(part, int) else self.encode_bytes(part.encode()))]

    def spelled_parts(self, text: str) -> list[str | int]:
        return [self.specials[part] if at % 2 else part for at, part in enumerate(self.special_pattern.split(text))]

    def encode_bytes(self, text: bytes) -> list[int]:
        """Tokens whose pieces make just this text, in the middle of a longer one. It may have parts of characters."""
        ids: list[int] = []
        for index, run in enumerate(BROKEN_CHARACTERS.split(text.decode(errors="surrogateescape"))):
            wanted = run.encode(errors="surrogateescape")
            usual = self.encode(self._lead + run)[self._lead_size :] if run and not index % 2 else []
            # A tokenizer may normalize the text, or strip it.
            ids += usual if b"".join(map(self.piece, usual)) == wanted else self._longest_pieces(wanted)
        return ids

    @cached_property
    def _lead(self) -> str:
        """Takes the space that would be put before the text."""
        return "\n" if self.adds_space else ""

    @cached_property
    def _lead_size(self) -> int:
        return len(self.encode(self._lead))

    def _longest_pieces(self, text: bytes) -> list[int]:
        """A byte that no token has is left out."""
        ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self.longest_piece), start, -1)
            end = next((end for end in ends if text[start:end] in self.ids), start + 1)
            if text[start:end] in self.ids:
                ids.append(self.ids[text[start:end]])
            start = end
        return ids

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """By piece. SentencePiece has a byte token for each letter too, and lists those first."""
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return _finder(self.specials)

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


def _finder(names: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of these at the earliest place, as its one group."""
    return re.compile(f"({_tree(sorted(filter(None, names))) or '(?!)'})")


def _tree(names: list[str]) -> str:
    """A pattern that branches letter by letter. A flat list would try each of Gemma's thousands at every space."""
    branches = []
    for _, group in groupby(filter(None, names), lambda name: name[0]):
        alike = list(group)
        shared = os.path.commonprefix(alike)
        branches.append(re.escape(shared) + _tree([name[len(shared) :] for name in alike]))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in names else ''}"


class _SplittingTokenizer(Tokenizer):
    """For a library that knows nothing of added tokens: it is given only the stretches of text between them."""

    def __init__(self, pieces: list[bytes], added: Mapping[int, Added], white_space: str | None) -> None:
        self._white_space = white_space
        self._stripping_before = {index for index, token in added.items() if token.strips_before}
        self._stripping_after = {index for index, token in added.items() if token.strips_after}
        self.pieces = pieces + [b""] * (max(added, default=0) + 1 - len(pieces))
        for index, token in added.items():
            self.pieces[index] = b"" if token.is_special else _sentencepiece_bytes(token.name)
        self.specials = {token.name: index for index, token in added.items() if token.is_special}
        self._words = {token.name: index for index, token in added.items() if not token.is_special}
        self._word_pattern = _finder(self._words)

    @abstractmethod
    def _encode_stretch(self, text: str, is_first: bool) -> list[int]: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_parts([text])

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        text, before = "", None
        for part in self._with_words(parts):
            if isinstance(part, str):
                text += part
            else:
                ids += self._encode_between(before, text, part)
                ids.append(part)
                text, before = "", part
        return ids + self._encode_between(before, text, None)

    def _with_words(self, parts: Iterable[str | int]) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int):
                yield part
            else:
                for index, found in enumerate(self._word_pattern.split(part)):
                    yield self._words[found] if index % 2 else found

    def _encode_between(self, before: int | None, text: str, after: int | None) -> list[int]:
        if before in self._stripping_after:
            text = text.lstrip(self._white_space)
        if after in self._stripping_before:
            text = text.rstrip(self._white_space)
        return self._encode_stretch(text, is_first=before is None) if text else []


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


class SentencePieceTokenizer(_SplittingTokenizer):
    def __init__(self, serialized: bytes, additions: Additions) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        model: Any = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
        added = dict(additions.tokens)
        for index, piece in enumerate(model.pieces):
            is_marker = piece.type == piece.USER_DEFINED and MARKER.fullmatch(piece.piece)
            if piece.type in (piece.CONTROL, piece.UNKNOWN) or is_marker or piece.piece in additions.special_names:
                token = added.setdefault(index, Added(piece.piece, is_special=True))
                if token.name == piece.piece:  # whatever a config says of it; but a config may give the id a new use
                    added[index] = token._replace(is_special=True)
            if index in added and added[index].is_special and piece.type in (piece.NORMAL, piece.USER_DEFINED):
                piece.type = piece.CONTROL  # or the library would find a special token's spelling in text
        super().__init__([_sentencepiece_bytes(piece.piece) for piece in model.pieces], added, additions.white_space)
        self._additions = additions
        self._spacing = self._bare = SentencePieceProcessor(model_proto=model.SerializeToString())
        if model.normalizer_spec.add_dummy_prefix:
            model.normalizer_spec.add_dummy_prefix = False
            self._bare = SentencePieceProcessor(model_proto=model.SerializeToString())
        bos = self.specials.get(additions.bos_name, self._bare.bos_id())
        self.bos = bos if additions.adds_bos and bos >= 0 else None
        self.ends = frozenset({self._bare.eos_id()} - {-1})
        self.adds_space = self.pieces[self.encode("a")[0]].startswith(b" ")

    def _encode_stretch(self, text: str, is_first: bool) -> list[int]:
        rules = self._additions
        adds_space = rules.space_at_start if is_first else rules.space_after_tokens
        if text.startswith((" ", "▁")) and not rules.space_before_space:
            adds_space = False
        return (self._spacing if adds_space else self._bare).encode(text)


class TiktokenTokenizer(_SplittingTokenizer):
    """Llama 3's tokenizer.model: a line for each token, in base64, with its rank."""

    def __init__(self, path: Path, additions: Additions) -> None:
        from tiktoken import Encoding

        lines = (line.split() for line in read_text(path, 64 << 20).splitlines() if line.strip())
        ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("tokens are missing")
        self._encoding = Encoding(path.name, pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
        metas = {index: Added(f"<|{name}|>", is_special=True) for index, name in enumerate(LLAMA3_SPECIALS, len(ranks))}
        # A fine-tune's files may give the reserved tokens other names, and the hub numbers them in another way.
        taken = {token.name for token in additions.tokens.values()}
        added = {index: token for index, token in metas.items() if token.name not in taken} | dict(additions.tokens)
        pieces = sorted(ranks, key=ranks.__getitem__) + [b""] * len(LLAMA3_SPECIALS)
        super().__init__(pieces, added, additions.white_space)
        self.bos = len(ranks)
        self.ends = frozenset({len(ranks) + 1})

    def _encode_stretch(self, text: str, is_first: bool) -> list[int]:
        # Meta's encoder cuts very long runs too: tiktoken's pattern overflows its stack on them.
        runs = re.finditer(r"\s+|\S+", text)
        cuts = [0, *(run.start() + cut for run in runs for cut in range(25_000, len(run[0]), 25_000)), len(text)]
        return [token for start, end in pairwise(cuts) for token in self._encoding.encode_ordinary(text[start:end])]


class JsonTokenizer(Tokenizer):
    def __init__(self, model: Any) -> None:
        """`model` is a `tokenizers.Tokenizer`."""
        import tokenizers

        self._model, self._long_turn = model, threading.Lock()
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
        with self._long_turn if len(text) > LONG_TEXT else nullcontext():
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
        additions = read_additions(path.parent)
        if path.suffix.lower() == ".json":
            return JsonTokenizer(_read_json(path, additions))
        with path.open("rb") as file:
            is_ranks = re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ 0\r?\n", file.read(64))
        return TiktokenTokenizer(path, additions) if is_ranks else SentencePieceTokenizer(path.read_bytes(), additions)
    except SpecguiError:
        raise
    except Exception as error:  # tokenizers raises plain Exceptions
        raise SpecguiError(f"{path} is damaged or not a tokenizer ({str(error)[:200]}). Download it again.") from error


def _read_json(path: Path, additions: Additions) -> Any:
    import tokenizers

    data = read_bytes(path, 256 << 20)
    model = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    # The file has the last word on the tokens that it knows. Its config may list later ones.
    for index, (name, is_special, before, after) in sorted(additions.tokens.items()):
        if model.id_to_token(index) is None and model.token_to_id(name) is None:
            token = tokenizers.AddedToken(name, special=is_special, lstrip=before, rstrip=after, normalized=False)
            model.add_tokens([token])
    return model


def is_same_vocabulary(ours: Sequence[bytes], theirs: Sequence[bytes]) -> bool:
    """Whether an id means the same to both. Special tokens may differ."""
    if min(len(ours), len(theirs)) < 0.95 * max(len(ours), len(theirs)):
        return False
    return all(one == other or not (one and other) for one, other in zip(ours, theirs, strict=False))

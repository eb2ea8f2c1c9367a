"""The tokenizer in a GGUF file's metadata, rebuilt for the library that it came from."""

from typing import Any

from specgui.errors import SpecguiError
from specgui.text.added_tokens import MARKER, Added, Additions
from specgui.text.formats import ChatFacts
from specgui.text.tokenizer import LLAMA3_PATTERN, JsonTokenizer, SentencePieceTokenizer, Tokenizer

Metadata = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
QWEN35_PATTERN = QWEN_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_pattern(ending: str, digits: str) -> str:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{ending}" for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return "|".join(words) + rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# The file gives only a name for how text is split before merging.
SPLITS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe", "lfm2"), (LLAMA3_PATTERN,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (QWEN_PATTERN,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", GPT2_PATTERN)),
    **dict.fromkeys(("gpt-2", "phi-2"), (GPT2_PATTERN,)),
    "qwen35": (QWEN35_PATTERN,),
    "tekken": (_cased_pattern("", ""),),
    "gpt-4o": (_cased_pattern("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"),),
}
WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "llama-v3", "tekken", "lfm2")
# llama.cpp takes these for special tokens, whatever kind the file gives them.
ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")
WHITE_SPACE = " \t\n\v\f\r"  # as C knows it
ELSEWHERE = "Name the model's original with --tokenizer."


def read_tokenizer(metadata: Metadata, name: str) -> Tokenizer:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own.get("model") not in ("llama", "gpt2", "gemma4"):
        raise SpecguiError(f"{name} has no tokenizer of a kind that can be read. {ELSEWHERE}")
    try:
        tokens = own["tokens"]
        kinds = own.get("token_type") or [NORMAL] * len(tokens)
        kinds = [
            CONTROL if token in ENDS or (kind == USER_DEFINED and MARKER.fullmatch(token)) else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
        added = _added(tokens, kinds, str(metadata.get("general.name", "")))
        if own["model"] == "llama":
            tokenizer = _sentencepiece(own, tokens, kinds, added)
        else:
            tokenizer = _byte_pairs(own, tokens, added)
    except SpecguiError:
        raise
    except Exception as error:  # both libraries raise plain Exceptions
        raise SpecguiError(f"The tokenizer in {name} is damaged ({str(error)[:200]}). {ELSEWHERE}") from error
    adds_bos = own.get("add_bos_token", own["model"] != "gpt2" or own.get("pre") in WHOLE_WORDS_FIRST)
    tokenizer.bos = _token_id(metadata, "bos") if adds_bos else None
    return tokenizer


def read_facts(metadata: Metadata, tokenizer: Tokenizer) -> ChatFacts:
    ids = {role: _token_id(metadata, role) for role in ("bos", "eos", "eot", "eom")}
    spellings = {token: name for name, token in tokenizer.specials.items()}
    names = {f"{role}_token": spellings[token] for role, token in ids.items() if token in spellings}
    templates = (metadata.get(f"tokenizer.chat_template{suffix}") for suffix in ("", ".tool_use"))
    template, for_tools = (each if isinstance(each, str) else "" for each in templates)
    ends = frozenset(token for role, token in ids.items() if role != "bos" and token is not None)
    return ChatFacts(template, names, ends, for_tools)


def _token_id(metadata: Metadata, role: str) -> int | None:
    token, tokens = metadata.get(f"tokenizer.ggml.{role}_token_id"), metadata.get("tokenizer.ggml.tokens")
    return token if type(token) is int and isinstance(tokens, list) and 0 <= token < len(tokens) else None


def _added(tokens: list[str], kinds: list[int], model_name: str) -> dict[int, Added]:
    # The file does not record that Phi-3's markers take up the space after them. llama.cpp goes by the model's name.
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    return {
        index: Added(token, kind == CONTROL, strips_after=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"))
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if token and kind in (CONTROL, USER_DEFINED)
    }


def _sentencepiece(own: Metadata, tokens: list[str], kinds: list[int], added: dict[int, Added]) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    model: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, BYTE in kinds
    model.normalizer_spec.add_dummy_prefix = own.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    # SentencePiece wants exactly one unknown token, and no spelling twice.
    unknown, seen = kinds.index(UNKNOWN) if UNKNOWN in kinds else tokens.index("<unk>"), set()
    for index, (token, score, kind) in enumerate(zip(tokens, own["scores"], kinds, strict=True)):
        piece = token.replace(" ", "▁")
        if piece in seen or not piece or (kind == UNKNOWN and index != unknown):
            piece, kind = f"<unused:{index}>", UNUSED
        seen.add(piece)
        model.pieces.add(piece=piece, score=score, type=UNKNOWN if index == unknown else kind)
    return SentencePieceTokenizer(model.SerializeToString(), Additions(added, white_space=WHITE_SPACE))


def _byte_pairs(own: Metadata, tokens: list[str], added: dict[int, Added]) -> Tokenizer:
    import tokenizers
    from tokenizers import AddedToken, decoders, pre_tokenizers

    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    if own["model"] == "gemma4":  # SentencePiece's spellings, with listed merges
        model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
        model.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        model.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    elif splits := SPLITS.get(own.get("pre", "")):
        whole_words_first = own["pre"] in WHOLE_WORDS_FIRST
        model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=whole_words_first))
        steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splits]
        model.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
        model.decoder = decoders.ByteLevel()
    else:
        raise SpecguiError(f"The GGUF file splits text by {str(own.get('pre'))[:40]!r}, which is unknown. {ELSEWHERE}")
    model.add_tokens(
        [AddedToken(t.name, special=t.is_special, rstrip=t.strips_after, normalized=False) for t in added.values()]
    )
    return JsonTokenizer(model)

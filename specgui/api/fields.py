"""Reads a request for a chat or a text completion. The other shapes of request are translated into these."""

import difflib
from dataclasses import dataclass
from typing import Any

from specgui.api.transport import switch
from specgui.errors import InputError
from specgui.settings import Settings
from specgui.shapes import Json

MOST_PROMPTS, MOST_NAMED = 256, 8
NEAR = 0.8  # by difflib's measure; a slip of one letter in five

# Fields that say nothing about the reply, or only hint at something that an open model has no control for.
ENVELOPE = frozenset(
    """model stream stream_options user metadata store service_tier prompt_cache_key prompt_cache_retention
    prompt_cache_options safety_identifier token_details verbosity prediction""".split()
)
# Features that we lack, and the values that leave them off.
LACKING: Json = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "best_of": [1],
    "suffix": [""],
}
# Other servers' names for our settings. Where a request has both, the first wins.
ALIASES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "ignore_eos": "ban_eos_token",
    "json_schema": "response_format",
    "guided_json": "response_format",
    "guided_regex": "regex",
    "regex_pattern": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "grammar_string": "grammar",
    "thinking_token_budget": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
    "reasoning_budget_tokens": "reasoning_budget",
}
NO_LIMIT_AT_MINUS_ONE = {"top_k": 0, "max_tokens": None, "reasoning_budget": None}


@dataclass(frozen=True)
class Asked:
    prompts: list[Any]  # a chat has one, its messages
    is_chat: bool
    settings: Settings
    notices: tuple[str, ...]
    model: str
    cache_key: str
    streams: bool
    with_usage: bool  # in a stream
    with_details: bool  # what the lens and the progress bar need
    echoes: bool


def read_request(body: Json, is_chat: bool) -> Asked:
    own = ENVELOPE | ({"messages"} if is_chat else {"prompt", "echo"})
    values = {name: value for name, value in body.items() if value is not None and name not in own}
    if is_chat and values.pop("echo", False):
        raise InputError("echo is only for /v1/completions. Leave it out.")
    if not is_chat and type(values.get("logprobs")) is int:
        values |= {"logprobs": True, "top_logprobs": values["logprobs"]}
    values = _under_our_names(values)
    notices = _drop_unknown(values, own)
    settings, echoes, options = Settings.parse(values), switch(body, "echo", False), body.get("stream_options")
    if echoes and (settings.logprobs or settings.top_logprobs):
        raise InputError("echo with logprobs is not supported: a prompt's tokens have none here. Leave one out.")
    if not isinstance(cache_key := body.get("prompt_cache_key") or "", str):
        raise InputError("prompt_cache_key must be text.")
    return Asked(
        [_read_messages(body.get("messages"))] if is_chat else _read_prompts(body.get("prompt")),
        is_chat,
        settings,
        notices,
        model=str(body.get("model") or ""),
        cache_key=cache_key,
        streams=switch(body, "stream", False),
        with_usage=isinstance(options, dict) and switch(options, "include_usage", False),
        with_details=switch(body, "token_details", False),
        echoes=echoes,
    )


def _under_our_names(values: Json) -> Json:
    for name, harmless in LACKING.items():
        if name in values and values.pop(name) not in harmless:
            raise InputError(f"{name} is not supported. {'Use tools' if 'function' in name else 'Leave it out'}.")
    if isinstance(values.get("structured_outputs"), dict):  # vLLM's
        values |= {f"guided_{kind}": value for kind, value in values.pop("structured_outputs").items() if value}
    if values.pop("guided_json_object", False):
        values["response_format"] = "json_object"
    for theirs, ours in reversed(ALIASES.items()):
        if theirs in values:
            values[ours] = values.pop(theirs)
    values |= {name: unlimited for name, unlimited in NO_LIMIT_AT_MINUS_ONE.items() if values.get(name) == -1}
    if isinstance(stop := values.get("stop"), list | str):
        values["stop"] = [text for text in (stop if isinstance(stop, list) else [stop]) if text != ""]
    if isinstance(choice := values.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
        values |= _only_allowed(Settings.parse({"tools": values.get("tools")}), choice.get("allowed_tools", choice))
    return values


def _only_allowed(settings: Settings, allowed: Any) -> Json:
    allowed = allowed if isinstance(allowed, dict) else {}
    names = Settings.parse({"tools": allowed.get("tools")}).functions
    tools = [tool for tool in settings.tools if tool["function"]["name"] in names]
    return {"tools": tools, "tool_choice": allowed.get("mode", "auto")}


def _drop_unknown(values: Json, own: frozenset[str]) -> tuple[str, ...]:
    """Clients send many fields that are meant for other servers. But one that is nearly ours is likely a slip."""
    unknown = [name for name in values if name not in Settings.describe()]
    if len(unknown) > len(Settings.describe()):
        raise InputError(f"The request has {len(unknown)} unknown fields, such as {unknown[0][:40]!r}. Leave them out.")
    for name in unknown:
        if near := difflib.get_close_matches(name[:80], [*Settings.describe(), *ALIASES, *own], 1, NEAR):
            raise InputError(f"{name[:80]!r} is not a setting. Did you mean {near[0]}?")
        del values[name]
    named = ", ".join(ascii(name[:40]) for name in unknown[:MOST_NAMED]) + " and more" * (len(unknown) > MOST_NAMED)
    return (f"These fields are unknown, and were not used: {named}.",) if unknown else ()


def _read_messages(given: Any) -> list[Any]:
    if not isinstance(given, list):
        raise InputError("messages must be a list of messages.")
    return given


def _read_prompts(given: Any) -> list[Any]:
    def is_prompt(one: Any) -> bool:
        return isinstance(one, str) or (isinstance(one, list) and all(type(token) is int for token in one))

    if is_prompt(given):
        return [given]
    if not (isinstance(given, list) and all(map(is_prompt, given))):
        raise InputError("prompt must be a string, a list of token ids, or a list of either.")
    if len(given) > MOST_PROMPTS:
        raise InputError(f"A request may have {MOST_PROMPTS} prompts. Send the others in another.")
    return given

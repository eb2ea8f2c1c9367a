"""The one schema. Page controls, presets, API fields, flags and the docs' table all come from it."""

import difflib
import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from specgui import shapes
from specgui.errors import InputError

S = TypeVar("S", bound="Schema")
SWITCH_WORDS = {"on": "auto", "yes": "auto", "true": "auto", "no": "off", "false": "off"}


def option(default: Any, text: str, low: float | None = None, high: float | None = None, **page: Any) -> Any:
    """Declare a field. `page` may hold its `group`, a plain `label`, a narrower `slider` (low, high, step), what it
    means when `unset`, an `example`, and `secret`."""
    return Field(default, description=text, ge=low, le=high, json_schema_extra=page)


@dataclass(frozen=True)
class Described:
    """A field as the fronts need it. `kind` is a JSON Schema type."""

    name: str
    kind: str
    default: Any
    help: str
    low: float | None
    high: float | None
    choices: list[str]
    group: str
    slider: tuple[float, float, float] | None
    unset: str  # what having no value means
    of_text: bool  # for a list
    is_secret: bool  # so that no message quotes it
    example: str
    label: str

    @property
    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.low is not None:
            return f"a {'whole number' if self.kind == 'integer' else 'number'} from {self.low} to {self.high}"
        return {"boolean": "true or false", "array": "a list", "object": "a mapping"}.get(self.kind, "text")


def _read_typed(text: str, field: Described) -> Any:
    """The field's type says what the text is: `0123` is a number only where a number is wanted."""
    word = text.strip().lower()
    if field.kind in ("array", "object"):
        return _read_collection(text, field)
    if field.kind == "string" and not field.choices:
        return text
    if "off" in field.choices:
        return SWITCH_WORDS.get(word, word)
    if field.kind == "integer" and re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", word):
        raise InputError(f"{field.name} cannot be {word}: the point may or may not mark thousands. Leave it out.")
    if field.kind in ("integer", "number") and re.fullmatch(r"[-+]?\d{1,30}", word):
        return int(word)
    return None if field.unset and word == "none" else word


def _read_collection(text: str, field: Described) -> Any:
    """Lists and mappings are JSON, with or without their brackets. Anything else is one entry."""
    for spelling in (text, f"[{text}]" if field.kind == "array" else f"{{{text}}}"):
        with suppress(ValueError, RecursionError):
            value = json.loads(spelling)
            if isinstance(value, dict) or (isinstance(value, list) and not field.of_text):
                return value
            if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
                return value
    return text


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    @cache
    def describe(cls) -> dict[str, Described]:
        described = {}
        for name, outer in cls.model_json_schema()["properties"].items():
            field = outer | outer.get("anyOf", [{}])[0]
            described[name] = Described(
                name,
                field["type"],
                cls.model_fields[name].default,
                field["description"],
                field.get("minimum"),
                field.get("maximum"),
                field.get("enum", []),
                field.get("group", ""),
                field.get("slider"),
                field.get("unset", ""),
                field.get("items", {}).get("type") == "string",
                field.get("secret", False),
                field.get("example", ""),
                field.get("label", name.replace("_", " ").capitalize()),
            )
        return described

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any]) -> S:
        """Like the constructor, but a fault becomes a sentence that says what is allowed."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault, fields = error.errors()[0], cls.describe()
            name = str(fault["loc"][0])
            if name not in fields:
                close = difflib.get_close_matches(name, fields, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The names are: {', '.join(fields)}."
                raise InputError(f"{name[:80]!r} is not a setting. {hint}") from error
            nested = fields[name].kind in ("array", "object", "string") and not fields[name].choices
            rule = fault["msg"].lower() if nested else f"it must be {fields[name].allowed}"
            if fields[name].is_secret:
                raise InputError(f"{name} is not in the right form. {fields[name].help}") from None
            raise InputError(f"{name} cannot be {repr(values[name])[:80]}: {rule}.") from error

    @classmethod
    def tidied(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values as people type them in files, flags and boxes, made ready for `parse`."""
        fields, tidy = cls.describe(), {}
        for name, value in values.items():
            field = fields.get(name)
            if field and isinstance(value, str):
                if value.strip() or field.kind in ("array", "object") or field.allowed == "text":
                    tidy[name] = _read_typed(value, field)
            elif value is not None:
                tidy[name] = value
        return tidy

    @property
    def given(self) -> dict[str, Any]:
        """The values that somebody chose, even those that equal their defaults."""
        return self.model_dump(exclude_unset=True)

    def changed(self: S, **values: Any) -> S:
        return self.parse(self.given | values)

    def over(self: S, defaults: S) -> S:
        """With what was not chosen here taken from `defaults`."""
        return self.parse(defaults.given | self.given)

    def beyond(self: S, defaults: S) -> dict[str, Any]:
        """The values that differ from those of `defaults`, as JSON has them."""
        usual = defaults.model_dump(mode="json")
        return {name: value for name, value in self.model_dump(mode="json").items() if value != usual[name]}


OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, (str, int)) else value)
Phrase = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]


# fmt: off
class Settings(Schema):
    """How one reply is generated."""

    temperature: float = option(0.7, "Higher is more varied; 0 is greedy.", 0, 5, group="Common", slider=(0, 2, 0.05))
    top_p: float = option(0.95, "Keep the likeliest tokens that add up to this probability.", 0, 1, group="Common", label="Top P")
    top_k: int = option(0, "Keep this many of the likeliest tokens; 0 keeps all.", 0, 10**6, group="Common", slider=(0, 200, 1), label="Top K")
    min_p: float = option(0.0, "Drop tokens under this share of the top probability.", 0, 1, group="Common", label="Min P")
    repetition_penalty: float = option(1.0, "Above 1, discourage tokens seen before.", 0.1, 5, group="Common", slider=(1, 2, 0.01))
    max_tokens: int | None = option(None, "The longest reply. Unset, it runs to its end or the context's.", 1, 2**20, group="Common", unset="no limit", label="Longest reply")
    seed: int | None = option(None, "One seed gives one reply. Unset or -1 picks one at random.", -2**63, 2**63, group="Common", unset="random")

    speculation: Literal["auto", "off", "draft", "lookup"] = option("auto", "Where guesses come from. auto uses whatever pays.", group="Speculation", label="Source of guesses")
    draft_tokens: int = option(0, "Guesses checked in each pass; 0 sizes it by measurement.", 0, 63, group="Speculation", label="Guesses in a pass")
    acceptance: Literal["match", "rejection", "top_k"] = option("match", "When a guess is kept. Only match keeps a seed's reply.", group="Speculation", label="Rule for keeping a guess")
    acceptance_k: int = option(3, "With top_k acceptance, keep a guess that is among this many likeliest.", 1, 100, group="Speculation", label="Likeliest tokens that count")

    reasoning_effort: Literal["auto", "none", "minimal", "low", "medium", "high", "xhigh", "max"] = option("auto", "auto is the model's habit, and none is no thinking. For a model without levels, any other turns it on.", group="Thinking", label="Thinking effort")
    reasoning_budget: int | None = option(None, "After this many tokens the thinking is closed, and the answer begins.", 0, 2**20, group="Thinking", unset="no limit", label="Thinking budget")
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(shapes.read_template_variables)] = option({}, "Variables for the model's chat template.", group="Thinking", example='{"enable_thinking": false}', label="Template variables")

    response_format: Annotated[dict[str, Any], BeforeValidator(shapes.read_response_format)] = option({}, "The answer is JSON that fits this JSON Schema; json_object is any object. OpenAI's shape works too.", group="Structured output", example='{"type": "object", "properties": {"city": {"type": "string"}}}', label="JSON Schema")
    regex: Annotated[str, Field(max_length=100_000)] = option("", "The whole answer matches this regular expression.", group="Structured output", label="Pattern")
    choice: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(max_length=4096), OneOrMore] = option((), "The answer is one of these texts.", group="Structured output", label="Allowed answers")
    grammar: Annotated[str, Field(max_length=100_000)] = option("", "The answer follows this grammar, in Lark or GBNF.", group="Structured output")

    tools: Annotated[tuple[dict[str, Any], ...], BeforeValidator(shapes.read_tools)] = option((), "Functions that the model may call, in OpenAI's shape. specgui reports such calls, and does not run them.", group="Tools", example='[{"name": "now", "description": "Tells the time"}]', label="Tool definitions")
    tool_choice: Annotated[str, BeforeValidator(shapes.read_tool_choice)] = option("auto", "auto, none, required, or the name of the tool to call.", group="Tools", label="Tool to call")
    parallel_tool_calls: bool = option(True, "Let a reply make several calls.", group="Tools", label="Several calls at once")

    temperature_last: bool = option(False, "Apply temperature after the filters, not before.", group="Filters")
    top_a: float = option(0.0, "Drop tokens under this times the square of the top probability.", 0, 1, group="Filters", label="Top A")
    tfs: float = option(1.0, "Tail-free sampling: cut where the curve of probabilities flattens.", 0, 1, group="Filters", label="Tail-free sampling")
    typical: float = option(1.0, "Keep this much probability, nearest the expected surprise.", 0, 1, group="Filters", label="Typical sampling")
    xtc_probability: float = option(0.0, "How often to exclude the top choices.", 0, 1, group="Filters", label="Exclude top choices")
    xtc_threshold: float = option(0.1, "XTC keeps only the least likely of the tokens this probable.", 0, 1, group="Filters", label="Threshold for excluding")
    mirostat: bool = option(False, "Steer the reply's surprise towards mirostat_tau (version 2).", group="Filters")
    mirostat_tau: float = option(5.0, "The surprise to aim for, in bits.", 0, 20, group="Filters", label="Mirostat target")
    mirostat_eta: float = option(0.1, "How fast mirostat corrects.", 0, 1, group="Filters", label="Mirostat rate")

    presence_penalty: float = option(0.0, "Subtracted once from each token that the reply has used.", -2, 2, group="Penalties")
    frequency_penalty: float = option(0.0, "Subtracted for each time that the reply has used a token.", -2, 2, group="Penalties")
    penalty_range: int | None = option(None, "Unset, repetition sees the prompt too, and presence and frequency only the reply. Set, all three see this many of the latest tokens; 0 is all. -1 is the reply so far if a presence or frequency penalty is set, else all.", -1, 2**20, group="Penalties", unset="each its own", label="Range of penalties")
    repetition_decay: int = option(-1, "Over how many tokens before that range a penalty fades; -1 is as many as the range.", -1, 2**20, group="Penalties", slider=(-1, 4096, 1), label="Fading of penalties")
    dry_multiplier: float = option(0.0, "DRY: the penalty for extending a repeated phrase; 0 is off.", 0, 10, group="Penalties", label="Phrase penalty")
    dry_base: float = option(1.75, "How fast DRY grows with the phrase's length.", 1, 4, group="Penalties", label="Growth of the phrase penalty")
    dry_allowed_length: int = option(2, "The longest phrase that may repeat freely.", 1, 50, group="Penalties", label="Longest free phrase")
    dry_sequence_breakers: Annotated[tuple[Phrase, ...], Field(max_length=32), OneOrMore] = option(("\n", ":", '"', "*"), "DRY's phrases end at tokens that hold one of these.", group="Penalties", label="Ends of phrases")

    n: int = option(1, "How many replies to write at once.", 1, 32, group="Replies", label="Replies at once")
    stop: Annotated[tuple[Phrase, ...], Field(max_length=32), OneOrMore] = option((), "The reply ends before any of these strings.", group="Replies", label="Stop strings")
    stop_token_ids: Annotated[tuple[TokenId, ...], Field(max_length=256), OneOrMore] = option((), "The reply ends at any of these tokens.", group="Replies", label="Stop tokens")
    ban_eos_token: bool = option(False, "Never end the turn; write until max_tokens.", group="Replies", label="Never end the turn")
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] = option({}, "Token ids, and what to add to their logits (-100 to 100).", group="Replies", label="Token bias")
    logprobs: bool = option(False, "Report each token's log-probability.", group="Replies", label="Log-probabilities")
    top_logprobs: int = option(0, "Report this many alternatives for each token.", 0, 20, group="Replies", label="Alternatives for a token")
    stream_interval: float = option(0.0, "The least time between streamed chunks, in seconds.", 0, 10, group="Replies", label="Time between chunks")

    cfg_scale: float = option(1.0, "Guidance away from negative_prompt; 1 is off.", 0, 10, group="Prompt", label="Guidance")
    negative_prompt: Annotated[str, Field(max_length=100_000)] = option("", "Raw text to steer away from.", group="Prompt")
    add_bos_token: bool = option(True, "Start with the BOS token, if the model uses one.", group="Prompt", label="Start token")
    token_healing: bool = option(False, "Take back the prompt's last token, and redraw it among those that start with its text.", group="Prompt")
    truncation: Literal["disabled", "auto"] = option("disabled", "auto leaves out the oldest text of a chat that outgrows the context, and says so. It is the default on the page and in the terminal.", group="Prompt", label="When the context is full")
    generate_window: int = option(512, "With truncation, the room made for the reply, and how many old tokens go when the context fills.", 1, 2**20, group="Prompt", slider=(1, 4096, 1), label="Room for the reply")
    cache_prompt: bool = option(True, "Reuse what your earlier requests computed of this prompt.", group="Prompt", label="Reuse the prompt")

    @property
    def formats(self) -> list[str]:
        """Which of the settings that constrain the answer are set."""
        return [name for name in ("response_format", "regex", "choice", "grammar") if getattr(self, name)]

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that may be called, by name."""
        named = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        if self.tool_choice in ("auto", "none") or (self.tool_choice == "required" and named):
            return {} if self.tool_choice == "none" else named
        if self.tool_choice not in named:
            raise InputError(f"tool_choice is {self.tool_choice[:130]}, but tools has no such tool. Add it, or use auto.")
        return {self.tool_choice: named[self.tool_choice]}

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def seeded(self) -> "Settings":
        """With a seed picked, if there is none."""
        return self.changed(seed=secrets.randbelow(2**31)) if self.seed in (None, -1) else self


Quantization = Literal["auto", "none", "int8", "int6", "int4"]


class ModelOptions(Schema):
    """What is loaded, and how it runs."""

    model: str | None = option(None, "A folder, a GGUF file, or a Hugging Face id as owner/model[@revision][:quant]. The default suits the device.")
    draft: str = option("auto", "Any smaller model, a draft head made for this one, or auto, mtp, self or none.")
    quantize: Quantization = option("auto", "The model's weights. auto keeps a quantized file as it is; otherwise it is int8 on the CPU kernels, else none. If that does not fit, it is the most precise that does.", label="Precision")
    draft_quantize: Quantization = option("auto", "The draft's weights. auto is int6 on the CPU kernels, else none; for self it is int4.", label="Precision of the draft")
    context: int | None = option(None, "Tokens of prompt and reply. The default is the trained length, up to 32768, as far as free memory allows.", 16, 2**20, label="Context length")
    chat_format: str = option("auto", "auto, llama2, llama3, chatml, or a .jinja file.")
    lora: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(max_length=16), OneOrMore] = option((), "A PEFT adapter's folder or Hugging Face id, as NAME or NAME:SCALE.", label="LoRA adapters")
    tokenizer: str | None = option(None, "A tokenizer kept elsewhere: its file, its folder or a Hugging Face id.")
    mmproj: str = option("auto", "A GGUF model's projector for pictures: a file, a folder or a Hugging Face id. auto takes the one beside the model. none leaves any model's pictures off.", label="Projector for pictures")
    experts_per_token: int | None = option(None, "How many experts each token uses, in place of the model's own number.", 1, 256, label="Experts for a token")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = option("auto", "auto, cpu, cuda, cuda:N or mps. On a Mac, auto takes the CPU kernels.")
    backend: Literal["auto", "cpu", "triton", "torch", "transformers"] = option("auto", "auto takes our own kernels: cpu on a CPU, and triton on an NVIDIA GPU. torch runs anywhere; transformers runs other architectures.", label="Back end")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", "For the triton and torch back ends. auto is bfloat16 where the device has it, else float16 (float32 on a CPU, and for Gemma).")
    compile: bool | None = option(None, "Compile decoding on the torch back end, where it is the default on CUDA. Either value chooses that back end on a GPU.")
    compile_prefill: bool = option(False, "Compile the reading of prompts too.")
    attention: Literal["auto", "flash", "efficient", "math"] = option("auto", "The torch back end's attention kernel.")
    chunk_size: int | None = option(None, "Prompt tokens read in one pass; 1 is sequential. The default is 144 on a CPU and 512 on a GPU.", 1, 8192)
    cache_dtype: Literal["auto", "8bit"] = option("auto", "8bit halves the KV cache.", label="Precision of the cache")
    cache_tokens: int | None = option(None, "Tokens that the KV cache holds for all chats together. The default is up to four contexts, as far as free memory allows.", 16, 2**24)
    threads: int | None = option(None, "CPU threads. The default is the physical cores that we may use, less any slow ones.", 1, 256)
    kernels: Literal["auto", "avx512", "avx512bw", "avx2", "i8mm", "neon", "portable"] = option(
        "auto", "Force a path of the CPU kernels."
    )
    tensor_parallel: int = option(1, "Shard the model over this many processes, one for each GPU. torchrun sets it for you.", 1, 256)
    gpu_split: Annotated[str, Field(pattern=r"^(auto|\d{1,6}(\.\d+)?(, ?\d{1,6}(\.\d+)?)*)$")] | None = option(None, "Spread layers over the GPUs: auto, or each one's gigabytes, such as 20,24.")
    rope_scale: float = option(1.0, "Divide positions by this, to stretch the context. It replaces a config's linear or YaRN factor.", 1, 1024, label="RoPE scale")
    rope_alpha: float | None = option(None, "Stretch the context by raising RoPE's base. Worked out when context exceeds the trained length.", 1, 10**6, label="RoPE alpha")
    draft_rope_scale: float = option(1.0, "rope_scale for the draft.", 1, 1024)
    draft_rope_alpha: float | None = option(None, "rope_alpha for the draft.", 1, 10**6)
    trained_context: int | None = option(None, "The length that the model was trained on, if its config is wrong.", 16, 2**24, label="Trained length")
    trust_export: bool = option(False, "Run an exported package that was built elsewhere. It holds native code.")
    profile: str | None = option(None, "Write a Chrome trace of the first reply to this file.")
    verbose: bool = option(False, "Log each request's settings.")

    @field_validator("gpu_split", mode="before")
    @classmethod
    def _as_yaml_reads_it(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list) else value and str(value).lower()


class ServerOptions(Schema):
    """Where the page and the API are served."""

    host: str = option("127.0.0.1", "The address to listen on. On a Space the default is 0.0.0.0.")
    port: int = option(7860, "The port to listen on.", 1, 65535)
    data_dir: str | None = option(None, "Where conversations and your presets are kept. The default is your user data folder.")
    models_dir: str | None = option(None, "A folder of models for the Models tab to list.")
    share: bool = option(False, "Open a public gradio.live link.")
    public: bool = option(False, "Treat browsers as visitors on loopback too, as behind a reverse proxy.")
    auth: Annotated[tuple[Annotated[str, Field(pattern=r"^[^:]+:.+$")], ...], OneOrMore] = option((), "Require a login, as USER:PASSWORD. The first is the owner's; any others are visitors'.", secret=True)
    api_key: Annotated[str, Field(min_length=1)] | None = option(None, "Require this key for the API and the metrics, and for the page of a shared server that has no logins.", secret=True)
    owner_token: Annotated[str, Field(pattern=r"^[!-~]{8,}$")] | None = option(None, "What makes a browser or a request the owner's: 8 or more characters. The default is a random one, kept in the data folder.", secret=True)
    visitor_models: Annotated[tuple[str, ...], OneOrMore] = option((), "A model that visitors may switch to. They may then also go back to the first.")
    visitor_max_tokens: int = option(2048, "The longest reply that a visitor may ask for.", 1, 2**20)
    visitor_replies: int = option(8, "The most replies that one visitor may have at once, and so their largest n.", 1, 256)
    visitor_requests: int = option(60, "The most requests that one visitor may make in a minute.", 1, 10**6)
    allow_origin: Annotated[tuple[Annotated[str, Field(pattern=r"^[a-z][a-z0-9+.-]*://[^\s/*]+/?$")], ...], OneOrMore] = option((), "A web page's origin, such as http://localhost:3000, that may use the API from a browser.")
    allow_host: Annotated[tuple[Annotated[str, Field(pattern=r"^[\w.-]+$")], ...], OneOrMore] = option((), "Another name by which a private server may be called, such as host.docker.internal.")
    mcp: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMore] = option((), "An MCP server whose tools the owner's chats may use: a command, a URL, or a .json file of mcpServers.", secret=True)
    log_chats: bool = option(False, "Write prompts and replies to the log.")
    remote: Annotated[str, Field(pattern=r"^https?://[^\s@?#]+$")] | None = option(None, "The URL of an OpenAI-compatible server to generate with, in place of a local model.", secret=True)
    remote_key: str | None = option(None, "That server's API key.", secret=True)
    remote_timeout: float = option(120.0, "How many seconds of silence from that server end a reply.", 0.1, 86400)
# fmt: on


# A person sees what was left out of a long chat. A program might not, so it has to ask for that.
INTERACTIVE = Settings(truncation="auto")
SHAPING_A_PROMPT = (
    "add_bos_token",
    "truncation",
    "generate_window",
    "max_tokens",
    "tools",
    "tool_choice",
    "response_format",
    "reasoning_effort",
    "chat_template_kwargs",
)

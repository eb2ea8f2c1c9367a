"""A small template for each way of writing calls and thinking, with a reply as such a model writes it."""

import json
from typing import NamedTuple

from tiny_models import copy_with
from tokenizers import AddedToken, Tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
CALLS = [("weather", {"city": 'Zü"rich', "days": 2}), ("weather", {"city": "Rome"})]
FIRST, SECOND = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)


class Dialect(NamedTuple):
    call: str  # Jinja for one, which is `c`, with the id `i`
    reply: str  # that makes CALLS, or only the first
    specials: tuple = ()
    thought: str = "{{ m.reasoning_content and '<think>' ~ m.reasoning_content ~ '</think>' }}"
    opening: str = "{% if enable_thinking is false %}<think></think>{% endif %}"
    thinking: str = "<think>\nHm.\n</think>\n\n"
    answer_head: str = ""

    @property
    def template(self):
        return (
            "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
            "{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{% if m.tool_calls %}" + self.thought + "{% endif %}{{ m.content }}"
            "{% for each in m.tool_calls %}{% set c, i = each.function, each.id %}" + self.call + "{% endfor %}"
            "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + self.opening + "{% endif %}"
        )


HERMES = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
TAGGED = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>"
PARAMETER = "<parameter=%s>\n%s\n</parameter>\n"
NAME, ARGUMENTS = "{{ c.name }}", "{{ c.arguments | tojson }}"
DIALECTS = {
    "Hermes": Dialect(HERMES % (NAME, ARGUMENTS), "\n".join(HERMES % ("weather", each) for each in (FIRST, SECOND))),
    "Qwen's XML": Dialect(
        TAGGED % (NAME, "{% for k, v in c.arguments.items() %}" + PARAMETER % ("{{ k }}", "{{ v }}") + "{% endfor %}"),
        "\n".join(TAGGED % (name, "".join(PARAMETER % pair for pair in given.items())) for name, given in CALLS),
        opening="<think>\n{% if enable_thinking is false %}</think>{% endif %}",
        thinking="Hm.\n</think>\n\n",
    ),
    "Mistral's list": Dialect(
        f'[TOOL_CALLS][{{"name": "{NAME}", "arguments": {ARGUMENTS}}}]',
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {FIRST}}}, {{"name": "weather", "arguments": {SECOND}}}]',
        ("[TOOL_CALLS]",),
    ),
    "Mistral's, with ids": Dialect(
        "{% if i | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ i }}}}[ARGS]{ARGUMENTS}",
        f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{FIRST}[TOOL_CALLS]weather[CALL_ID]abcDEF124[ARGS]{SECOND}",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "Mistral": Dialect(
        f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
        f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        "[THINK]{{ m.reasoning_content }}[/THINK]",
        "",
        "[THINK]Hm.[/THINK]",
    ),
    "Gemma 4": Dialect(
        "<|tool_call>call:" + NAME + "{{ '{' }}{% for k, v in c.arguments | dictsort %}"
        '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
        '<|tool_call>call:weather{city:<|"|>Zü"rich<|"|>,days:2}<tool_call|>'
        '<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|><|tool_response>',
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"),
        "<|channel>thought\n{{ m.reasoning }}<channel|>",
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "harmony": Dialect(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{FIRST}<|call|>",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>", "<|constrain|>"),
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
        "{{ reasoning_effort }}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "Llama 3": Dialect(
        f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        f'<|python_tag|>{{"name": "weather", "parameters": {FIRST}}}',
        ("<|python_tag|>",),
    ),
}


def with_template(model, folder, template, specials=()):
    """A tiny model's vocabulary has room for a few more tokens."""
    copy_with(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(name, special=True) for name in specials])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder

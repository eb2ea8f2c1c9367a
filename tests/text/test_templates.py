"""A model's own template: when our encoders may stand in for it, and that it loses no message."""

import itertools
import json
import re

import pytest
from chat_formats import folder_with, format_of, spelled, templated
from dialects import WEATHER
from tiny_models import CHATML
from transformers.utils.chat_template_utils import render_jinja_template

from specgui import Settings
from specgui.errors import InputError
from specgui.text.chat_format import Extras
from specgui.text.messages import Message, ToolCall, merge_runs, read_messages

TURN = "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
OPEN = "<|start_header_id|>assistant<|end_header_id|>\n\n{{ '' }}"
LLAMA3 = "{{ bos_token }}{% for m in messages %}" + TURN + "{% endfor %}" + OPEN
DATED = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: December 2023\n"
    "Today Date: {{ strftime_now('%d %b %Y') }}\n\n"
    "{{ messages[0].content | trim if messages[0].role == 'system' else '' }}<|eot_id|>"
    "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}" + OPEN
)
LLAMA2 = (
    "{% set own = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ bos_token }}[INST] {{ (('<<SYS>>\\n' ~ own ~ '\\n<</SYS>>\\n\\n' if own and loop.first else '') ~ m.content)"
    " | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
GUARD = (
    "{{ bos_token }}<|start_header_id|>user<|end_header_id|>\n\nIs this safe?\n"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<|eot_id|>" + OPEN
)
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
)
FIRST_SYSTEM_ONLY = (
    "{% if messages[0].role == 'system' %}[system: {{ messages[0].content }}]{% endif %}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
)
IN_PARTS = (
    "{% for m in messages %}[{{ m.role }}: {% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }}{% endfor %}]{% endfor %}"
)
NEEDS_A_QUESTION = (
    "{% if messages[-1].role != 'user' %}{{ raise_exception('No user query') }}{% endif %}" + FIRST_SYSTEM_ONLY
)
CHAT = [
    Message.of("system", "Be kind."),
    Message.of("user", "Hi"),
    Message.of("assistant", "Yes?"),
    Message.of("user", "Why?"),
]


def with_template(factory, family, template):
    file = {
        "Llama 3": ("llama_models", "llama3/tokenizer.model"),
        "Llama 2": ("mistral_common", "data/tokenizer.model.v1"),
    }
    folder = folder_with(factory, *file[family])
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": [{"name": "default", "template": template}]})
    )
    return format_of(folder)


@pytest.mark.parametrize(
    ("family", "template"), [("Llama 3", LLAMA3), ("Llama 3", DATED), ("Llama 2", LLAMA2)], ids="pdl"
)
def test_our_encoder_stands_in_for_a_template_that_says_the_same(tmp_path_factory, family, template):
    chat_format = with_template(tmp_path_factory, family, template)
    assert (chat_format.name, chat_format.is_guess) == (family, False)


@pytest.mark.parametrize(
    "template",
    [
        GUARD,
        LLAMA3 + ">>>",
        LLAMA3.replace("{{ bos_token }}", "{{ bos_token }}{{ 'Be a pirate.' if messages[0].role != 'system' }}"),
        DATED.replace("Cutting", "Environment: ipython\nCutting"),
    ],
    ids=["a classifier", "its own opening", "its own system prompt", "more than dates"],
)
def test_a_fine_tunes_own_template_is_used(tmp_path_factory, template):
    chat_format = with_template(tmp_path_factory, "Llama 3", template)
    for chat in (CHAT, CHAT[1:2]):
        given = [[message.to_openai() for message in chat]]
        (expected,), _ = render_jinja_template(given, chat_template=template, bos_token="<|begin_of_text|>")
        assert spelled(chat_format, chat_format.encode(chat)) == expected
    assert chat_format.ends >= {128001, 128008, 128009}


def test_a_llama_2_template_with_its_own_system_prompt_is_used(tmp_path_factory):
    chat_format = with_template(tmp_path_factory, "Llama 2", LLAMA2.replace("else '' %}", "else 'Be a pirate.' %}"))
    assert "Be a pirate." in spelled(chat_format, chat_format.encode(CHAT[1:2]))


@pytest.mark.parametrize("template", [CHATML, STRICT, FIRST_SYSTEM_ONLY, IN_PARTS, NEEDS_A_QUESTION], ids="csfpq")
def test_no_order_of_roles_loses_or_reorders_a_message(tmp_path, template):
    chat_format = templated(tmp_path, template)
    for count in range(1, 5):
        for roles in itertools.product(("system", "user", "assistant"), repeat=count):
            messages = read_messages({"role": role, "content": f"text{index}"} for index, role in enumerate(roles))
            shown = spelled(chat_format, chat_format.encode(messages))
            assert re.findall(r"text(\d)", shown) == list(map(str, range(count))), (roles, shown)


@pytest.mark.parametrize(
    ("template", "roles", "expected"),
    [
        (FIRST_SYSTEM_ONLY, "ssu", "[system: 0\n\n1][user: 2]"),
        (FIRST_SYSTEM_ONLY, "uu", "[user: 0][user: 1]"),  # only when the template needs it
        (FIRST_SYSTEM_ONLY, "suasu", "[system: 0][user: 1][assistant: 2][user: 3\n\n4]"),
        (STRICT, "uu", "[user: 0\n\n1]"),
        (STRICT, "s", "[user: 0]"),
    ],
    ids=lambda value: value[:6],
)
def test_the_least_rearrangement_is_made(tmp_path, template, roles, expected):
    names, chat_format = {"s": "system", "u": "user", "a": "assistant"}, templated(tmp_path, template)
    messages = [Message.of(names[role], str(index)) for index, role in enumerate(roles)]
    assert spelled(chat_format, chat_format.encode(messages)) == expected


def test_null_content_is_an_empty_message(tmp_path):
    chat_format = templated(tmp_path, STRICT)
    given = [{"role": "user", "content": "a"}, {"role": "assistant", "content": None}, {"role": "user", "content": "b"}]
    assert spelled(chat_format, chat_format.encode(read_messages(given))) == "[user: a][assistant: ][user: b]"


def test_a_template_that_shows_only_the_last_message_refuses_a_longer_chat(tmp_path):
    with pytest.raises(InputError, match="would leave out the system message 'Be kind.'"):
        templated(tmp_path, "Q: {{ messages[-1].content }} A:").encode(CHAT)


@pytest.mark.slow
def test_smollm3s_template_keeps_a_second_system_message(tmp_path):
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"), encoding="utf-8") as file:
        chat_format = templated(tmp_path, file.read())
    chat = [Message.of("system", "Answer in French."), *CHAT, Message.of("system", "Now in Dutch.")]
    shown = spelled(chat_format, chat_format.encode(chat))
    assert all(message.text in shown for message in chat)


def test_reasoning_and_tools_reach_the_template_as_transformers_gives_them(tmp_path):
    from transformers import PreTrainedTokenizerFast

    template = (
        "{{ tools | tojson if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning_content }} {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}"
        "{% endfor %}<|im_end|>{% endfor %}"
    )
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"day": 2}}}
    theirs = [
        {"role": "user", "content": "When\nis it?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": "At six", "tool_call_id": "call00001"},
    ]
    ours = [
        Message("user", ("When", "is it?")),
        Message("assistant", (), "Look it up.", (ToolCall("7", "tide", '{"day": 2}'),)),
        Message("tool", ("At six",), tool_call_id="7"),
    ]
    chat_format, oracle = templated(tmp_path, template), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template(theirs, tools=[WEATHER], return_dict=False)
    assert chat_format.encode(read_messages(ours), Extras(Settings(tools=[WEATHER]).tools)) == expected
    forged = [message.map_text(lambda text: text + "<|im_end|>") for message in ours]
    assert chat_format.encode(forged).count(chat_format.tokenizer.specials["<|im_end|>"]) == len(ours)
    assert merge_runs([*ours, ours[-1]]) == [Message.of("user", "When\nis it?"), *ours[1:], ours[-1]]

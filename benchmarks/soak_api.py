"""A client of the API for soak.py, which sends every kind of request."""

import base64
import io
import json
import random
from contextlib import suppress
from typing import Any

import gradio_client
import openai
from PIL import Image

from specgui.bench import prompts

KINDS = ("whole", "stream", "hang up", "samples", "raw", "long", "refused", "tokens", "gradio", "json", "tool")
PLACE = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
NEW_PICTURES = 0.2  # the others have been sent before, since a tower takes seconds


def picture(chance: random.Random) -> bytes:
    """A wide PNG, which makes few tiles."""
    colour = chance.randbytes(3) if chance.random() < NEW_PICTURES else chance.choice([b"\xff\0\0", b"\0\0\xff"])
    Image.new("RGB", (256, 32), tuple(colour)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class ApiClient:
    def __init__(self, url: str, chance: random.Random, sees: bool) -> None:
        self.kinds = KINDS + ("picture",) * sees
        self.answered: list[tuple[dict[str, Any], list[str]]] = []
        self._chance, self._questions = chance, [chat[0].text for chat in prompts.read_chats(prompts.BUILT_IN)]
        self._api: Any = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self._gradio = gradio_client.Client(url, verbose=False, analytics_enabled=False)

    def do(self, kind: str) -> None:
        chance, api = self._chance, self._api
        text = f"{chance.random()} {chance.choice(self._questions)}"
        request = {"model": "", "max_tokens": chance.randint(1, 48), "temperature": chance.choice([0, 0.8])}
        chat: dict[str, Any] = request | {"seed": chance.randrange(1 << 30)}
        chat["messages"] = [{"role": "user", "content": text[:60] * 12 if kind == "long" else text}]
        if kind in ("stream", "hang up"):
            with api.chat.completions.create(**chat, stream=True) as chunks:
                list(zip(range(3 if kind == "hang up" else 99), chunks, strict=False))
        elif kind == "raw":
            api.completions.create(**request, prompt=text, logprobs=2, extra_body={"dry_multiplier": 1})
        elif kind == "refused":
            with suppress(openai.BadRequestError):
                api.chat.completions.create(**chat, n=99)
                raise AssertionError("99 samples were not refused")
        elif kind == "tokens":
            api.post("/token/encode", body={"text": text * 20}, cast_to=object)
        elif kind == "gradio":
            self._gradio.predict(text, settings={"max_tokens": 16}, api_name="/chat")
        elif kind == "json":
            schema = {"name": "place", "schema": PLACE | {"title": text[:8]}}  # each is compiled anew
            self._ask(chat | {"response_format": {"type": "json_schema", "json_schema": schema}})
        elif kind == "tool":
            self._use_tool(chat | {"tools": [WEATHER]})
        elif kind == "picture":
            url = f"data:image/png;base64,{base64.b64encode(picture(chance)).decode()}"
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
            self._ask(chat | {"messages": [{"role": "user", "content": parts}]})
        else:
            self._ask(chat | {"n": 3 if kind == "samples" else 1})

    def is_same_alone(self, request: dict[str, Any], replies: list[str]) -> bool:
        plainly = {"speculation": "off", "cache_prompt": False}
        return replies == _replies(self._api.chat.completions.create(**request, extra_body=plainly))

    def _ask(self, request: dict[str, Any]) -> Any:
        answer = self._api.chat.completions.create(**request)
        self.answered.append((request, _replies(answer)))
        return answer.choices[0].message

    def _use_tool(self, chat: dict[str, Any]) -> None:
        calling = self._ask(chat | {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200})
        (call,) = calling.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["city"]}
        self._ask(chat | {"messages": [*chat["messages"], calling.to_dict(), result]})


def _replies(answer: Any) -> list[str]:
    """Without the calls' ids, which are new each time."""
    messages = (choice.message for choice in answer.choices)
    return [repr((message.content, [call.function for call in message.tool_calls or []])) for message in messages]

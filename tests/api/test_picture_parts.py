"""Pictures in all three shapes of request, through their makers' own clients; and on to a remote server."""

import base64
import json
import logging
import random

import anthropic
import openai
import pytest
from picture_files import KINDS, data_url, flag, saved
from PIL import Image
from seeing_models import showing
from servers import OWNER, PUBLIC, call, mock_server, serving
from support import ask, user

from specgui import Progress, Settings, SpecguiError
from specgui.serving.remote import Remote
from specgui.text.messages import Message, ToolCall
from specgui.text.picture_parts import picture_part
from specgui.text.pictures import Picture

pytestmark = pytest.mark.slow

DATA = KINDS["JPEG"]()
URL, PICTURE = data_url(DATA), Picture(DATA)  # the file itself, which has not been through our reader
SOURCE = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(DATA).decode()}
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def url(seer):
    with serving(seer, log_chats=True, **PUBLIC) as url:  # the owner's list of models would read all on the disk
        yield url


def through_each_client(url, chat, items, blocks):
    """The reply and the prompt's length, three times; and the length that was counted beforehand."""
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    client, claude = openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)
    first = client.chat.completions.create(model="", messages=chat, **GREEDY)
    second = client.responses.create(model="", input=items, temperature=0, max_output_tokens=12)
    third = claude.messages.create(model="", messages=blocks, max_tokens=12, extra_body={"temperature": 0})
    return [
        (first.choices[0].message.content, first.usage.prompt_tokens),
        (second.output_text, second.usage.input_tokens),
        (third.content[0].text, third.usage.input_tokens + third.usage.cache_read_input_tokens),
    ], claude.messages.count_tokens(model="", messages=blocks).input_tokens


def test_a_picture_between_texts(url, seer, caplog):
    wanted, texts = ask(seer, [showing("See", PICTURE, "What?")], **GREEDY), ("See", "What?")
    other = ask(seer, [showing("See", Picture(saved(flag().rotate(180), "PNG")), "What?")], **GREEDY)
    assert other.text != wanted.text

    def around(kind, picture):
        before, after = ({"type": kind, "text": text} for text in texts)
        return user([before, picture, after])

    chat = around("text", {"type": "image_url", "image_url": {"url": URL, "detail": "low"}})
    items = around("input_text", {"type": "input_image", "image_url": URL, "detail": "auto"})
    with caplog.at_level(logging.INFO, "specgui"):
        replies, count = through_each_client(url, chat, items, around("text", {"type": "image", "source": SOURCE}))
    assert replies == [(wanted.text, count)] * 3 and count == wanted.stats.prompt_tokens
    assert ask(seer, chat, **GREEDY).text == wanted.text
    assert call(f"{url}/v1/token/encode", {"text": chat})[1]["length"] == count
    assert caplog.text.count('{"type": "image_url"}') == 3 and "base64" not in caplog.text


def test_a_picture_in_a_tools_result(url, seer):
    calling = Message("assistant", ("",), tool_calls=(ToolCall("1", "look", "{}"),))
    wanted = ask(seer, [showing("Look"), calling, Message("tool", (PICTURE,), tool_call_id="1")], **GREEDY)
    chat = [calling.to_openai(), {"role": "tool", "tool_call_id": "1", "content": [picture_part(URL)]}]
    items = [
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": URL}]},
    ]
    blocks = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        *user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": SOURCE}]}]),
    ]
    replies, count = through_each_client(url, *(user("Look") + shape for shape in (chat, items, blocks)))
    assert replies == [(wanted.text, count)] * 3 and count > seer.picture_tokens(PICTURE)


def test_no_address_is_fetched_and_no_path_is_opened(url, tmp_path):
    asked, path = [], tmp_path / "a.jpg"
    path.write_bytes(DATA)
    with mock_server(lambda request: (asked.append(request.path), request.answer(200, DATA))) as other:
        for place in (f"{other}/a.jpg", path.as_uri(), str(path)):
            for route, body in {
                "chat/completions": {"messages": user([picture_part(place)])},
                "responses": {"input": user([{"type": "input_image", "image_url": place}])},
                "messages": {"messages": user([{"type": "image", "source": {"type": "url", "url": place}}])},
            }.items():
                status, answer = call(f"{url}/v1/{route}", body)
                assert status == 400 and "Picture 1 must be sent as base64" in answer["error"]["message"]
    assert not asked


def test_refusals_name_their_cause(url, generator):
    def refusal(url, *messages):
        return call(f"{url}/v1/chat/completions", {"messages": messages})[1]["error"]["message"]

    assert "Picture 2 is damaged" in refusal(url, *user([picture_part(URL), picture_part(data_url(b"Hello"))]))
    assert "must be user or tool" in refusal(url, {"role": "system", "content": [picture_part(URL)]}, *user("Hi"))
    with serving(generator, **PUBLIC) as blind:
        assert "cannot see pictures. Choose a model that can" in refusal(blind, *user([picture_part(URL)]))
        listed = [call(f"{each}/v1/models")[1]["data"][0]["input_modalities"] for each in (blind, url)]
        assert listed == [["text"], ["text", "image"]]
        assert "cannot see pictures" in Remote(blind, None, 30).open(None).why_blind


def test_pictures_do_not_count_as_text_but_a_visitors_are_limited(seer):
    photo = saved(Image.frombytes("RGB", (1500, 1500), random.Random(0).randbytes(3 * 1500**2)), "PNG")
    block = {"type": "image", "source": SOURCE | {"data": base64.b64encode(photo).decode()}}  # 9 MB
    with serving(seer, **PUBLIC) as url:
        for count, headers, status in ((1, {}, 200), (4, {}, 413), (4, OWNER, 200)):
            assert call(f"{url}/v1/messages/count_tokens", {"messages": user([block] * count)}, **headers)[0] == status


def test_pictures_pass_through_to_a_remote_server(url, seer):
    remote, messages = Remote(url, None, 30).open(None), [showing(PICTURE, "What?")]
    events = list(remote.chat(messages, Settings(**GREEDY, cache_prompt=False)))
    assert any(isinstance(event, Progress) and event.stage == "pictures" for event in events)
    assert ask(remote, messages, **GREEDY).text == ask(seer, messages, **GREEDY).text
    assert remote.picture_tokens(PICTURE) == seer.picture_tokens(PICTURE)


def test_another_kind_of_server_gets_a_data_url_without_metadata():
    bodies = []

    def respond(request):
        if request.path == "/v1/models":
            return request.answer(200, {"data": [{"id": "one", "owned_by": "vllm"}]})
        bodies.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        return request.answer(400, {"error": {"message": "Not a multimodal model"}})

    with mock_server(respond) as url, pytest.raises(SpecguiError, match="Not a multimodal model"):
        ask(Remote(url, None, 30).open(None), user([picture_part(URL), {"type": "text", "text": "What?"}]))
    picture, text = bodies[0]["messages"][0]["content"]
    head, sent = picture["image_url"]["url"].split(",")
    image = Picture(base64.b64decode(sent)).image()
    assert (head, text, dict(image.getexif())) == ("data:image/jpeg;base64", {"type": "text", "text": "What?"}, {})
    assert image.tobytes() == PICTURE.image().tobytes()

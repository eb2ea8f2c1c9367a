"""Markdown exports, in which each turn stays a turn."""

import random
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from specgui.store import exchange, markdown_blocks
from specgui.store.records import Attachment
from specgui.text.messages import Message, ToolCall


def headings(markdown):
    tokens = MarkdownIt("commonmark").parse(markdown)
    return [
        tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open" and not token.level
    ]


OPENERS = ["```", "````py", "~~~", "``` `", "<!--", "-->", "<script>", "<PRE", "</pre>", "<style", "<textarea>", "<?"]
OPENERS += ["<!X", "<![CDATA[", "<div>", "</details>", "<a>", "[a]: b '", "text", "", "", "---", "{}", "- " * 30 + "<"]
PREFIXES = ["", "", "", " ", "   ", "    ", "\t", "> ", "- ", "1. ", "  - ", "text "]


def test_every_turns_heading_is_still_a_heading():
    def text():
        lines = (chance.choice(PREFIXES) + chance.choice(OPENERS) for _ in range(chance.randint(1, 6)))
        return "".join(line + chance.choice(["\n", "\n", "\n", "\r\n", "\r", " "]) for line in lines)

    for seed in range(400):
        chance = random.Random(seed)
        turns = [Message.of("system", text()), Message.of("user", text())]
        turns += [Message("assistant", (text(),), text(), (ToolCall("1", text(), '{\n"a": "```"}'),))]
        conversation, messages = exchange.as_whole([*turns, Message.of("tool", text()), Message.of("user", "End")])
        conversation.title, messages[0].attachments = text(), [Attachment(name=text(), text=text())]
        markdown, speakers = exchange.to_markdown(conversation, messages), "System User Assistant Tool User".split()
        assert [each for each in headings(markdown) if each in speakers] == speakers, seed
        assert all(message.content.rstrip() in markdown for message in messages), seed


def exported(text):
    return exchange.to_markdown(*exchange.as_whole([Message.of("user", text), Message.of("assistant", "A")], "T"))


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("````py\n```", "\n````"),
        ("<!-- a\n", "-->"),
        ("```\n<!--\n```", ""),
        ("- ```\n  a", ""),
        ("Use `<script>` or <!-- here", ""),
        ("<details>\n<script>a</script>\n\n</details>", ""),
        ("<details><summary>a</summary>\n\n```", "\n```\n\n</details>"),
    ],
)
def test_only_what_is_open_is_closed(text, ending):
    assert exported(text) == f"# T\n\n## User\n\n{text}{ending}\n\n## Assistant\n\nA\n"


@pytest.mark.parametrize("text", ["Add a <script> tag", "- <!-- a", "<div>\n<!-- a", "> <style>"])
def test_nor_does_a_browser_lose_the_next_turn(text):
    tags, browser = [], HTMLParser()
    browser.handle_starttag = lambda tag, _: tags.append(tag)
    browser.feed(MarkdownIt("commonmark").render(exported(text)))
    assert tags.count("h2") == 2


def test_an_attachment_stays_in_its_fence_and_is_the_same_for_the_model():
    conversation, (message,) = exchange.as_whole([Message.of("user", "Q")])
    message.attachments = [Attachment(name="a.md", text="```\n# In\n````\n")]
    tokens = MarkdownIt("commonmark").parse(exchange.to_markdown(conversation, [message]))
    assert [token.content for token in tokens if token.type == "fence"] == ["```\n# In\n````\n"]
    assert exchange.showing(conversation, [message])[0].message.text == "File: a.md\n```\n```\n# In\n````\n```\n\nQ"


def test_a_text_that_is_too_costly_to_parse_is_fenced(monkeypatch):
    monkeypatch.setattr(markdown_blocks, "LEAST_SECONDS", 0)
    text = "> ```\nx\n" * 4000
    assert f"## User\n\n````\n{text}````\n\n## Assistant" in exported(text)

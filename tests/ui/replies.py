"""Random replies, and ways to read what is drawn of them."""

import re
from html.parser import HTMLParser
from itertools import count

# Each @ becomes a word of its own.
PHRASES = [
    *("@ @", "**@**", "*@* ~~@~~", "**@：**请@", "`@`", "`@ | @`", "<b title=@>@</b>", "<!-- @ -->", "@<br>@", "@ | @"),
    *(
        "$@$",
        "$|@|$",
        r"$\|@\|$",
        "$$@$$ @",
        r"\[ @ \] @",
        r"\(@\)",
        "$@/@:$@",
        "$5 @ $6",
        "$$ @",
        r"\[ @",
        "$$@$$ (@)",
    ),
    *(
        r"\begin{aligned} @ &= @ \\ @ \end{aligned} @",
        "[@][@]",
        "[^@]",
        "[@](@)",
        "http://a.example/@",
        "<http://@.io>",
    ),
    *('[@](http://a.example/@ "@")', '![@ *@*](http://a.example/@ "@")', "[![@](http://@.io '@')](http://@.io)"),
]
# Each % becomes a phrase.
BLOCKS = [
    *("%", "% %\n%", "# %", "%\n===", "---", "> %\n> %", "def @():\n    %", "    %\n\n    %", ">" * 30 + " %"),
    *("- %\n- %", "- [ ] %\n\n- [x] %", "1. %\n   - %\n2. %\n\n   %", "7) %", "- " * 15 + "%", "- % | @\n-|-"),
    *("```python @\n@ = '@'\n\n@\n```", "~~~@ @\n%\n~~~", "- @\n  ```@ @\n  %\n  ```", "```pycon\n>>> @\n@\n```"),
    *("| % | @ |\n|:-|-:|\n| % | % |\n| % | @ | @ |\n| @ |", "@ | @\n--|--", "> | @ |\n> |-|\n> | % | % |"),
    *("$$\n@\n=\n@\n$$", "\\[\n@\n- @\n> @\n\\] @", "$$\n\n@\n\n- @\n\n$$", "- @\n  $$\n  @\n  + @\n  $$", "$$", "```"),
    *("[@]: @", '[@]: http://a.example/@ "@"', "[^@]: %", "\\begin{cases}\n@\n- @\n- @\n- @\n\\end{cases}"),
]


def random_reply(chance, blocks):
    text = "".join(chance.choice(BLOCKS) + chance.choice(["\n", "\n\n", "\n\n"]) for _ in range(blocks))
    numbers = count()
    return re.sub("@", lambda _: f"w{next(numbers)}w", re.sub("%", lambda _: chance.choice(PHRASES), text))


def joined(blocks):
    """As the browser puts them together."""
    return "".join(shell.replace(" data-pieces>", " data-pieces>" + "".join(pieces)) for shell, pieces in blocks)


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found, self.roots, self.text, self._depth = [], [], "", 0
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))
        if self._depth == 0:
            self.roots.append(tag)
        self._depth += tag not in ("br", "hr")

    def handle_endtag(self, tag):
        self._depth -= 1

    def handle_data(self, data):
        self.text += data
        if self._depth == 0:
            self.roots.append("text")

"""What a web page shows, as Markdown."""

from specgui.store.records import Attachment

SUFFIXES = (".html", ".htm", ".xhtml")
NOT_SHOWN = ["head", "script", "style", "template", "svg"]


def read(data: bytes, name: str, most_characters: int) -> Attachment:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(data, "lxml")  # Python's own parser nests each <p>, <li> or <td> that has no end tag
    for element in page(NOT_SHOWN):
        element.extract()
    for picture in page("img"):  # its address may hold the whole picture
        picture.replace_with(str(picture.get("alt", "")))
    converter = MarkdownConverter(
        heading_style="atx", strip=["a"], table_infer_header=True, escape_asterisks=False, escape_underscores=False
    )
    return Attachment(name=name, text=converter.convert_soup(page).strip()[: most_characters + 1], is_markdown=True)

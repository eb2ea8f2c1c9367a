"""Attachments that are read in a worker."""

import io

import pptx
import pytest
from documents import BODY, TABLE, WRITERS, book, slides, unzipped, with_scans, word, workbook, zipped
from PIL import Image
from pypdf import PdfReader, PdfWriter, Transformation
from servers import mock_server

from benchmarks.handbook import write_pdf
from specgui import SpecguiError
from specgui.retrieval.passages import split
from specgui.store.attachments import MOST_CHARACTERS, read_attachment
from specgui.store.readers import office, pdf, web_page

pytestmark = pytest.mark.slow


def text_of(reader, data):
    """Without the time that a worker takes to start."""
    return reader.read(data, "file", MOST_CHARACTERS).text


@pytest.mark.parametrize("kind", WRITERS)
def test_headings_and_tables_are_kept(tmp_path, kind):
    file = read_attachment(WRITERS[kind](tmp_path / f"Tides.{kind.upper()}"))
    assert file.is_markdown and file.text.lstrip("#").startswith(" Tides\n")
    assert TABLE in file.text and "High at six." in file.text and "run()" not in file.text


def test_cells_read_as_they_are_shown_and_chapters_in_their_order(tmp_path):
    assert "| 25% | 2024-01-02 |" in text_of(office, workbook(tmp_path / "a.xlsx").read_bytes())
    assert text_of(office, book(tmp_path / "a.epub").read_bytes()).endswith("See below.\n\nThe end.")


def test_slides_keep_their_numbers_with_or_without_a_title(tmp_path):
    deck = pptx.Presentation(slides(tmp_path / "a.pptx"))
    _, third = (deck.slides.add_slide(deck.slide_layouts[6]) for _ in range(2))
    third.shapes.add_textbox(0, 0, 99, 99).text = "No title"
    deck.save(data := io.BytesIO())
    file = office.read(data.getvalue(), "a.pptx", MOST_CHARACTERS)
    assert "[slide 1]\n## Tides\n" in file.quoted and file.quoted.endswith("[slide 3]\nNo title\n```\n\n")
    assert [chunk.place for chunk in split(file, 400)] == ["slide 1", "slide 3"]


def test_the_content_counts_before_the_name(tmp_path):
    assert TABLE in read_attachment(word(tmp_path / "renamed.pdf")).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "shift_jis"])
def test_a_web_page_in_any_encoding_and_without_end_tags(encoding):
    page = f'<meta charset="{encoding.removesuffix("-sig")}"><title>T</title>' + "<p>満潮" * 2000
    assert text_of(web_page, page.encode(encoding)).split("\n\n") == ["満潮"] * 2000


def test_nothing_that_a_document_points_to_is_read(tmp_path):
    asked, secret = [], tmp_path / "secret.txt"
    secret.write_text("swordfish")
    with mock_server(lambda request: (asked.append(request.path), request.answer(200))) as url:
        entities = f'<!DOCTYPE html SYSTEM "{url}/dtd" [<!ENTITY near SYSTEM "{secret.as_uri()}">]>'
        page = f'{entities}<html><body>{BODY}<p>&near;</p><img src="{url}/img" alt="Chart"/></body></html>'
        parts = unzipped(book(tmp_path / "a.epub")) | {"a.xhtml": page}
        texts = text_of(web_page, page.encode()), text_of(office, zipped(parts))
    assert not asked and all("Chart" in text and "swordfish" not in text for text in texts)


def test_documents_that_cannot_be_read(tmp_path, monkeypatch):
    good = word(tmp_path / "good.docx")
    for name, content, cause in [
        ("cut.docx", good.read_bytes()[:2000], "cannot be read as a document .* Save it again"),
        ("photos.zip", zipped({"a.jpg": "x"}), "is an archive.* Unpack it"),
        ("app.html", b"<script>run()</script>", "has no text in it. To attach its source"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SpecguiError, match=f"{name} {cause}"):
            read_attachment(tmp_path / name)
    monkeypatch.setattr(office, "LARGEST_UNPACKED", 1 << 20)
    with pytest.raises(SpecguiError, match="unpacks to more than the limit of 1 MB"):
        text_of(office, zipped(unzipped(good) | {"word/document.xml": " " * (1 << 20)}))


def test_scanned_pages_are_named_to_the_user_and_the_model(tmp_path):
    typed = write_pdf(tmp_path / "typed.pdf", ["One", "", "Two"])
    file = read_attachment(with_scans(tmp_path / "a.pdf", typed, 2, 3, 6))
    assert [(scan.page, scan.picture.size) for scan in file.pictures] == [(n, (1200, 1600)) for n in (2, 3, 6)]
    assert file.model_copy(update={"pictures": []}).quoted == (
        "File: a.pdf (pages 2–3, 6 are scans or pictures, and were not read)\n"
        "```\n[page 1]\nOne\n\n[page 5]\nTwo\n```\n\n"
    )


def test_a_stamp_does_not_hide_a_scan_and_a_logo_does_not_make_one(tmp_path):
    def with_picture(scale):
        Image.new("L", (595, 842)).save(picture := io.BytesIO(), "PDF")
        writer = PdfWriter(write_pdf(tmp_path / "a.pdf", ["Scanned with a phone", ""]))
        writer.pages[0].merge_transformed_page(PdfReader(picture).pages[0], Transformation().scale(scale))
        writer.write(tmp_path / "a.pdf")
        return tmp_path / "a.pdf"

    assert pdf.read(with_picture(0.2).read_bytes(), "a.pdf", MOST_CHARACTERS).scanned_pages == []
    assert read_attachment(with_picture(1)).needs_sight

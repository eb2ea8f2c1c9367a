"""The same short document, as other programs' libraries write it."""

import datetime
import io
from zipfile import ZIP_DEFLATED, ZipFile

from pypdf import PdfWriter

ROWS = [["Port", "Hour"], ["Tromsø", "6"]]
TABLE = "| Port | Hour |\n| --- | --- |\n| Tromsø | 6 |"
BODY = "<h1>Tides</h1><p>High at six.</p>"
BODY += "<table><tr><th>Port</th><th>Hour</th></tr><tr><td>Tromsø</td><td>6</td></tr></table>"


def word(path):
    import docx

    document = docx.Document()
    document.add_heading("Tides")
    document.add_paragraph("High at six.")
    fill(document.add_table(2, 2))
    document.save(path)
    return path


def slides(path):
    import pptx

    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Tides", "High at six."
    fill(slide.shapes.add_table(2, 2, 0, 2_000_000, 4_000_000, 1_000_000).table)
    deck.save(path)
    return path


def workbook(path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.title, notes = "Tides", book.create_sheet("Notes")
    for row in ROWS:
        book.active.append(row)
    notes.append(["High at six.", 0.25, datetime.date(2024, 1, 2)])
    notes["B1"].number_format = "0%"
    book.save(path)
    return path


def web_page(path):
    path.write_text(f"<!DOCTYPE html><meta charset=utf-8><style>p {{}}</style>{BODY}<script>run()</script>", "utf-8")
    return path


def book(path):
    """Its chapters are not in the order of their names."""
    items = "".join(f'<item id="{name}" href="{name}.xhtml" media-type="application/xhtml+xml"/>' for name in "ab")
    chapter = '<html xmlns="http://www.w3.org/1999/xhtml"><body>{}</body></html>'.format
    parts = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
        '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/></rootfiles></container>',
        "book.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest>'
        '<spine><itemref idref="b"/><itemref idref="a"/></spine></package>',
        "a.xhtml": chapter('<p id="end">The end.</p>'),
        "b.xhtml": chapter(BODY + '<p>See <a href="a.xhtml#end">below</a>.</p>'),
    }
    path.write_bytes(zipped(parts))
    return path


WRITERS = {"docx": word, "pptx": slides, "xlsx": workbook, "html": web_page, "epub": book}


def fill(table):
    for row, texts in zip(table.rows, ROWS, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text


def zipped(parts):
    with ZipFile(data := io.BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


def unzipped(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_scans(path, source, *scanned):
    """The PDF, with a picture put in as each of these pages."""
    from PIL import Image

    writer = PdfWriter(source)
    for number in scanned:
        Image.new("L", (60, 80), 200).save(picture := io.BytesIO(), "PDF")
        writer.merge(number - 1, picture)
    writer.write(path)
    return path

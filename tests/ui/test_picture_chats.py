"""Pictures and scans in the page's chats, with no browser."""

import json
from dataclasses import replace

import pytest
from documents import with_scans
from PIL import Image
from seeing_models import as_picture, noise, showing
from support import ask
from ui.visits import OWNER, Talk

from benchmarks.handbook import write_pdf
from specgui import SpecguiError
from specgui.retrieval.showing import describe_shown
from specgui.store import exchange
from specgui.store.attachments import read_attachment
from specgui.store.conversations import Conversations
from specgui.store.readers import pdf, picture
from specgui.store.records import Attachment, new_id
from specgui.ui import branches, composer, listing, race
from specgui.ui.chat import Chat
from specgui.ui.replaying import settings_of
from specgui.ui.tab import Tab
from specgui.ui.view import View

pytestmark = pytest.mark.slow


def photo(seed):
    return picture.read(noise(seed).data, f"<b>{seed}.png")


def scan(folder, pages, typed=("",)):
    return with_scans(folder / "scan.pdf", write_pdf(folder / "typed.pdf", typed), *pages)


def kept(visit):
    with visit.transaction() as db:
        return [row[0] for row in db.execute("SELECT data FROM pictures")]


def drawn(visit, **tab):
    return json.dumps(View(visit, Tab(chat=visit.chat, **tab)).draw())


def test_every_way_of_answering_again_has_the_picture(tmp_path, seer):
    talk = Talk(tmp_path, seer)
    first, visit = talk.ask("What?", photo(1)), talk.visit
    assert first.content == ask(seer, [showing(noise(1), "What?")], **settings_of(first.recipe).given).text
    visit.prepared.write({f"edit:{first.parent}": "Whom?"})
    for act, target in ((Chat.replay, first.id), (Chat.regenerate, first.id), (Chat.edit, first.parent)):
        act(Chat(visit), target)
        assert "<global-img>" in talk.prompt(reply := talk.reply())
        assert act is not Chat.replay or reply.content == first.content
    race.start(visit, first.id, with_draft=False)
    talk.reply()
    assert {run.text for run in race.Race.model_validate_json(visit.prepared.get("race")).runs} == {first.content}
    branches.take_question_back(visit)
    (chip,) = visit.prepared.under("chip")
    composer.enqueue(visit, key := new_id(), composer.Queued(text="", files=[chip]).model_dump_json())
    Chat(visit).send(key)
    assert "<global-img>" in talk.prompt(talk.reply()) and kept(visit) == [noise(1).data]


def test_drawing_reads_no_picture_and_names_stay_text(tmp_path, seer):
    talk, statements = Talk(tmp_path, seer), []
    reply = talk.ask("What?", photo(1))
    composer.attach(talk.visit, new_id(), photo(2))
    view = View(talk.visit, Tab(chat=talk.visit.chat, prompt=reply.id))
    view.draw()
    with talk.visit.transaction() as db:
        db.set_trace_callback(statements.append)
    page = json.dumps([view.draw(), drawn(talk.visit)])
    assert statements and not any("pictures" in statement for statement in statements)
    assert f"&lt;b&gt;2.png \\u00b7 {seer.picture_tokens(noise(2))} tokens" in page and "<b>1.png" not in page
    assert not talk.visit.store.listing(noise(1).digest[:8]) and talk.visit.store.listing("1.png")


def test_a_picture_goes_with_the_last_thing_that_names_it_and_undo_brings_it_back(tmp_path, seer):
    talk = Talk(tmp_path, seer)
    talk.visit.site.conversations = Conversations(tmp_path)
    talk.visit = talk.visit.to("")
    first, _, visit = talk.ask("One", photo(1), photo(2)), talk.ask("Two", photo(2)), talk.visit
    one, two = noise(1).data, noise(2).data

    def on_disk():
        files = b"".join(path.read_bytes() for path in tmp_path.glob("conversations.db*"))
        return [data for data in (one, two, noise(3).data) if data[60:90] in files or data[-60:-30] in files]

    composer.attach(visit, key := new_id(), photo(3))
    composer.detach(visit, key)
    assert on_disk() == [one, two]
    undo = branches.delete_message(visit, first.parent).undo
    assert on_disk() == [two]
    visit.site.undoing.undo("", undo)
    undo = listing.delete(visit, visit.chat).undo
    assert on_disk() == []
    visit.site.undoing.undo("", undo)
    assert sorted(kept(visit)) == sorted([one, two])


def test_only_its_owner_is_given_a_picture(tmp_path, seer):
    talk = Talk(tmp_path, seer)
    talk.ask("", photo(1))
    composer.attach(mine := talk.visit.to(""), new_id(), photo(2))
    theirs = type(mine)(mine.site, replace(OWNER, is_owner=False, visitor="other", browser="other"), "")
    for wanted in (noise(1), noise(2)):
        found = [visit.store.picture(wanted.digest, False, visit.unbegun.place) for visit in (mine, theirs)]
        assert found == [wanted.data, None]
    assert talk.visit.conversation.title == "<b>1.png"


def test_an_export_brings_its_pictures_and_an_import_checks_them(tmp_path, seer):
    talk, path = Talk(tmp_path, seer), tmp_path / "chat.json"
    talk.ask("One", photo(1), pdf.read(scan(tmp_path, [1]).read_bytes(), "scan.pdf", 99))
    reply = talk.ask("Two", photo(1))
    path.write_text(text := "".join(listing.export(talk.visit, "json")[1]))
    assert text.count("base64,") == 2 and "Picture: " in "".join(listing.export(talk.visit, "md")[1])
    other = Talk(tmp_path, seer)
    other.visit = other.visit.to(listing.bring_in(other.visit, path).opened)
    Chat(other.visit).replay(other.reply().id)
    assert other.reply().content == reply.content and kept(other.visit) == kept(talk.visit)
    for pictures, cause in (({}, "`pictures` lacks one"), ({noise(1).digest: "data:;base64,PHN2Zz4"}, "is damaged")):
        path.write_text(json.dumps(json.loads(text) | {"pictures": pictures}))
        with pytest.raises(SpecguiError, match=f"Nothing was imported.*{cause}"):
            exchange.read_import(path)


def test_other_programs_pictures_are_kept_if_the_file_holds_them(tmp_path):
    path, notices, url = tmp_path / "chat.json", [], noise(1).data_url
    files = [{"type": "image", "url": each} for each in (url, url[:99], "/api/v1/files/1")]
    theirs = {"chat": {"messages": [{"role": "user", "content": "What?", "files": files}]}}
    path.write_text(json.dumps([theirs, {"messages": [showing(noise(1), "What?").to_openai()]}]))
    (_, (first,)), (_, (second,)) = exchange.read_import(path, notices)
    assert first.message.pictures == [noise(1)] and second.message == showing(noise(1), "What?")
    assert first.content.count("[") == 2 and "pictures were left out" in notices[0]
    vast = as_picture(Image.new("RGB", (1000, 1000)))
    path.write_text(json.dumps([showing(vast, vast).to_openai()]))
    with pytest.raises(SpecguiError, match="more pictures than one import can read"):
        exchange.read_import(path, limit=path.stat().st_size)


def test_a_blind_model_refuses_a_new_picture_and_goes_on_without_old_ones(tmp_path, seer, generator):
    talk = Talk(tmp_path, seer)
    talk.ask("", photo(1))
    talk.visit.host.current = talk.generator = generator
    assert "You can go on" in drawn(talk.visit) and "Load SmolVLM" in drawn(talk.visit)
    reply = talk.ask("And?")
    assert "1.png (a picture, which is not shown)" in talk.prompt(reply)
    assert describe_shown(reply.recipe.selection.shown) == ["This model cannot see, so it was not shown <b>1.png."]
    all_scans = read_attachment(scan(tmp_path, [1]))
    for file, cause in ((photo(2), "cannot see pictures"), (all_scans, "scan.pdf is a scan.*cannot see.*OCR")):
        with pytest.raises(SpecguiError, match=cause):
            talk.ask("This?", file)


def test_scanned_pages_are_given_as_far_as_they_fit(tmp_path, seer, monkeypatch):
    monkeypatch.setattr(pdf, "SCAN_SIDE", 80)
    talk, file = Talk(tmp_path, seer), pdf.read(scan(tmp_path, range(1, 26)).read_bytes(), "scan.pdf", 99)
    assert [each.page for each in file.pictures] == [*range(1, 21)]
    (shown,) = (reply := talk.ask("What?", file)).recipe.selection.shown
    last = len(shown.pages)
    assert 3 < last < 19 and talk.prompt(reply).count("<global-img>") == last
    said = f"shown pages 1–{last} of scan.pdf, as scanned. It did not read pages {last + 1}–25: the context has no room"
    assert said in describe_shown([shown])[0]
    for _ in range(4):
        reply = talk.ask("And page 20? " * 4)
    assert reply.recipe.selection.dropped_turns and "[page 20]" in talk.prompt(reply)


def test_passages_leave_room_for_pictures_and_an_old_picture_goes_with_its_turn(tmp_path, seer):
    talk, text = Talk(tmp_path, seer), Attachment(name="long.txt", text="Boats leave early. " * 900)
    reply = talk.ask("When?", text, *map(photo, range(8)))
    assert reply.recipe.selection.excerpts[0].passages and talk.prompt(reply).count("<global-img>") == 8
    reply = talk.ask("And?", *map(photo, range(8, 15)))
    assert reply.recipe.selection.dropped_turns == 1 and talk.prompt(reply).count("<global-img>") == 7
    assert not reply.recipe.figures.dropped_turns

"""What the page's replies are given of a chat with files."""

import random

import pytest
from servers import mock_server
from tiny_models import SMOLLM
from ui.visits import Talk

import specgui
from benchmarks.handbook import facts_of, pages_with, write_pdf
from specgui.retrieval.fitting import fit_files
from specgui.retrieval.selection import as_given
from specgui.serving.remote import Remote
from specgui.settings import INTERACTIVE
from specgui.store import exchange
from specgui.store.attachments import read_attachment
from specgui.store.records import Attachment, StoredMessage
from specgui.ui.chat import Chat

FILLER = "Boats leave early. " * 200
LONG = Attachment(name="long.txt", text=f"{FILLER}The keeper is Ingrid. {FILLER}The toll is nine. {FILLER}")


@pytest.fixture(scope="module")
def model(tiny):
    with specgui.load(tiny, draft="none", context=1024) as loaded:
        yield loaded


def messages_of(path):
    return [message.message for message in path]


def test_each_question_gets_its_own_passages_also_when_edited_or_replayed(tmp_path, model):
    talk = Talk(tmp_path, model)
    first = talk.ask("Who is the keeper?", LONG)
    assert "Ingrid" in talk.prompt(first) and "nine" not in talk.prompt(first)
    assert "Ingrid" in talk.prompt(talk.ask("Why?"))
    talk.visit.prepared.write({f"edit:{first.parent}": "What is the toll?"})
    Chat(talk.visit).edit(first.parent)
    assert "nine" in talk.prompt(talk.reply()) and "Ingrid" not in talk.prompt(talk.reply())
    Chat(talk.visit).regenerate(first.id)
    assert talk.prompt(talk.reply()) == talk.prompt(first)

    store, chat = talk.visit.store, talk.visit.chat
    exported = exchange.to_json(store.get(chat), store.messages(list(store.outline(chat).parents)))
    (tmp_path / "chat.json").write_text(exported, "utf-8")
    ((conversation, messages),) = wholes = exchange.read_import(tmp_path / "chat.json")
    store.create(wholes)
    talk.visit = talk.visit.to(conversation.id)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "context", 800)  # which would choose fewer passages
        Chat(talk.visit).replay(messages[1].id)
    assert talk.reply().content == first.content and talk.reply().recipe.selection == first.recipe.selection


def test_a_file_that_fits_stays_whole_and_cached_as_the_chat_outgrows_the_context(tmp_path, model):
    talk, file = Talk(tmp_path, model), Attachment(name="a.txt", text=FILLER[:700])
    first, size = talk.ask("When?", file), len(model.encode(file.text))
    assert first.recipe.selection is None and size > 512
    for number in range(12):
        reply = talk.ask(f"And what of the boat that has the number {number}?")
        assert file.quoted in talk.prompt(reply) and reply.recipe.figures.cached_tokens > size
    assert reply.recipe.selection.dropped_turns and not reply.recipe.selection.excerpts


def test_of_several_files_the_latest_that_fit_go_whole_and_each_other_has_a_passage(tmp_path, model):
    talk = Talk(tmp_path, model)
    older, newer = Attachment(name="older", text=FILLER[:600]), Attachment(name="newer", text=FILLER[:300])
    talk.ask("Read this.", older)
    reply = talk.ask("Who is the keeper?", LONG, newer)
    assert newer.quoted in talk.prompt(reply) and "Ingrid" in talk.prompt(reply)
    excerpts = reply.recipe.selection.excerpts
    assert [excerpt.name for excerpt in excerpts if excerpt.passages] == ["older", "long.txt"]


def test_a_long_file_sent_with_no_question_is_sampled(tmp_path, model):
    (excerpt,) = Talk(tmp_path, model).ask("", LONG).recipe.selection.excerpts
    assert excerpt.passages and not excerpt.is_matched


def test_neither_a_long_question_nor_a_great_many_files_shut_the_files_out(model):
    note = Attachment(name="a", text="The toll is nine.")
    path = [StoredMessage(role="user", content=FILLER[:700], attachments=[note])]
    assert fit_files(path, messages_of, model, INTERACTIVE) is None
    files = [Attachment(name=f"{number}.txt", text=f"{number} {FILLER[:600]}") for number in range(40)]
    path = [StoredMessage(role="user", content="Who is the keeper?", attachments=[LONG, *files])]
    (given,) = messages_of(as_given(path, fit_files(path, messages_of, model, INTERACTIVE)))
    assert "keeper is Ingrid" in given.text and len(model.encode([given])) <= 512


@pytest.mark.slow
def test_any_chat_with_files_leaves_room_for_the_reply(model):
    for seed in range(60):
        chance, path = random.Random(seed), []
        settings = INTERACTIVE.changed(generate_window=chance.choice([8, 100, 300]))
        for _ in range(chance.randint(1, 8)):
            sizes = chance.choices([20, 300, 900, 9000], k=chance.choice([0, 0, 0, 1, 2]))
            files = [Attachment(name="a", text=f"{chance.random()} {LONG.text[:size]}") for size in sizes]
            path.append(StoredMessage(role="user", content="When do boats leave?", attachments=files))
            path.append(StoredMessage(role="assistant", content=FILLER[: chance.randint(1, 300)]))
        if any(message.attachments for message in path):
            given = as_given(path[:-1], fit_files(path[:-1], messages_of, model, settings))
            assert len(model.encode(messages_of(given))) <= model.context - settings.generate_window, seed


@pytest.mark.slow
def test_a_remote_server_that_hides_its_tokens_is_given_passages_by_an_estimate(model):
    listed = {"data": [{"id": "far", "owned_by": "vllm", "max_model_len": 2048}]}
    with mock_server(lambda request: request.answer(200, listed)) as url:
        remote = Remote(url, None, 5).open(None)
    path = [StoredMessage(role="user", content="Who is the keeper?", attachments=[LONG])]
    (given,) = messages_of(as_given(path, fit_files(path, messages_of, remote, INTERACTIVE)))
    assert "Ingrid" in given.text and len(given.text) < 3 * 2048


@pytest.mark.slow
def test_facts_in_a_hundred_pages_reach_the_model_when_asked_for_in_other_words(tmp_path):
    facts = facts_of("tuning")
    pages, found = pages_with(facts, 100), 0
    file = read_attachment(write_pdf(tmp_path / "handbook.pdf", pages))
    with specgui.load(SMOLLM, draft="none", context=8192) as generator:
        for fact in facts:
            path = [StoredMessage(role="user", content=fact.question, attachments=[file])]
            given = as_given(path, fit_files(path, messages_of, generator, INTERACTIVE))
            prompt = " ".join(generator.decode(generator.encode(messages_of(given))).split())
            before, is_given, _ = prompt.partition(fact.sentence)
            if is_given:
                found += 1
                assert fact.sentence in pages[int(before.rpartition("[page ")[2].partition("]")[0]) - 1]
    assert len(facts) == 20 and found >= 17

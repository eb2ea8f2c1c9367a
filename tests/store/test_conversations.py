"""Changes to a conversation's tree, and taking them back."""

import random

import pytest

from specgui import SpecguiError
from specgui.store.conversations import Conversations
from specgui.store.prepared import Prepared
from specgui.store.records import Conversation, StoredMessage


def random_chat(store, chance):
    conversation, messages = Conversation(), []
    for number in range(chance.randint(1, 12)):
        parent = chance.choice([None, *(message.id for message in messages)])
        messages.append(StoredMessage(role="user", content=str(number), parent=parent))
    store.create([(conversation, messages)])
    store.update(conversation.id, current=chance.choice(messages).id)
    return conversation.id, [message.id for message in messages]


def everything(store, chat):
    ids = list(store.outline(chat).parents)
    forks = [store.last_shown_under(chat, key) for key in (None, *ids)]
    return store.get(chat), store.messages(ids), forks, Prepared(store.database, chat).get("message")


def test_each_fork_goes_back_to_the_branch_that_it_last_showed():
    chance, store = random.Random("forks"), Conversations(None)
    for _ in range(40):
        chat, ids = random_chat(store, chance)
        outline = store.outline(chat)
        last_child = {outline.parents[key]: key for key in ids}
        for current in [store.get(chat).current, *chance.choices(ids, k=5)]:
            store.update(chat, current=current)
            last_child |= {outline.parents[key]: key for key in outline.path_to(current)}
        for start in (None, *ids):
            end = start
            while end in last_child:
                end = last_child[end]
            assert store.last_shown_under(chat, start) == end


def test_whatever_is_deleted_comes_back_as_it_was():
    chance, store = random.Random("deleting"), Conversations(None)
    for _ in range(60):
        chat, ids = random_chat(store, chance)
        Prepared(store.database, chat).write({"message": "Unsent"})
        before, target = everything(store, chat), chance.choice(ids)
        gone = chance.choice([ids, [target], store.outline(chat).subtree(target)])
        restore = store.delete(chat) if gone is ids else store.delete_messages(chat, gone, None)
        left = store.outline(chat).parents
        assert left.keys() == set(ids) - set(gone) and set(left.values()) <= {None, *left}
        assert (Prepared(store.database, chat).get("message") is None) == (gone is ids)
        restore()
        assert everything(store, chat) == before


def test_no_one_else_can_change_or_delete_a_conversation():
    store = Conversations(None)
    mine, other = store.of("me"), store.of("you", "your browser")
    chat, ids = random_chat(mine, random.Random(1))
    before, reply = everything(mine, chat), StoredMessage(role="assistant", content="", parent=mine.get(chat).current)
    other.update(chat, title="Taken", pinned=True)
    for change in (other.delete, lambda c: other.delete_messages(c, ids[:1], None), lambda c: other.append(c, [reply])):
        with pytest.raises(SpecguiError):
            change(chat)
    assert not other.advance(chat, reply) and not other.listing() and everything(mine, chat) == before

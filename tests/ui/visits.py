"""The page's server side, with no browser."""

from support import eventually

from specgui.serving.access import Caller
from specgui.serving.host import ModelHost, Status
from specgui.serving.service import Service
from specgui.settings import ModelOptions, ServerOptions, Settings
from specgui.store.conversations import Conversations
from specgui.store.presets import Presets
from specgui.store.records import new_id
from specgui.ui import composer
from specgui.ui.chat import Chat
from specgui.ui.markup import Markup
from specgui.ui.replaying import prompt_of, settings_of
from specgui.ui.undoing import Undoing
from specgui.ui.visit import Site, Visit

OWNER = Caller(is_owner=True, visitor="", is_anonymous=False)


def offline_visit(folder, markup=None, generator=None, **flags):
    host = ModelHost(ModelOptions())
    host.current, host.status = generator, Status(loading=False)
    service, store = Service(host, ServerOptions()), Conversations(None)
    site = Site(service, store, Presets(folder), Settings(**flags), "", [], markup or Markup(), Undoing())
    return Visit(site, OWNER, "")


class Talk:
    """A chat on the page, with no browser."""

    def __init__(self, folder, generator):
        self.visit, self.generator = offline_visit(folder, generator=generator, max_tokens=8), generator

    def ask(self, text, *files):
        key, keys = new_id(), [new_id() for _ in files]
        for its_key, file in zip(keys, files, strict=True):
            composer.attach(self.visit, its_key, file)
        composer.enqueue(self.visit, key, composer.Queued(text=text, files=keys).model_dump_json())
        if answer := Chat(self.visit).send(key):
            self.visit = self.visit.to(answer.opened)
        return self.reply()

    def reply(self):
        eventually(lambda: not self.visit.job)
        return self.visit.message(self.visit.conversation.current)

    def prompt(self, reply):
        """As "Show the exact prompt" has it, which must be as long as the one that was run."""
        made = reply.recipe
        ids = self.generator.encode(prompt_of(self.visit.path_with_pictures(reply.parent), made), settings_of(made))
        assert len(ids) == made.figures.prompt_tokens
        return self.generator.decode(ids)

"""The page's server side, with no browser and no model."""

from specgui.serving.access import Caller
from specgui.serving.host import ModelHost, Status
from specgui.serving.service import Service
from specgui.settings import ModelOptions, ServerOptions, Settings
from specgui.store.conversations import Conversations
from specgui.store.presets import Presets
from specgui.ui.markup import Markup
from specgui.ui.undoing import Undoing
from specgui.ui.visit import Site, Visit

OWNER = Caller(is_owner=True, visitor="", is_anonymous=False)


def offline_visit(folder, markup=None, generator=None, **flags):
    host = ModelHost(ModelOptions())
    host.current, host.status = generator, Status(loading=False)
    service, store = Service(host, ServerOptions()), Conversations(None)
    site = Site(service, store, Presets(folder), Settings(**flags), "", [], markup or Markup(), Undoing())
    return Visit(site, OWNER, "")

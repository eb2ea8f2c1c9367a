"""All that one tab shows, drawn from the store and the running jobs. A part whose name starts with = is a value."""

from specgui.errors import SpecguiError
from specgui.ui import listing, model_panel, sharing
from specgui.ui.elements import Parts, alert
from specgui.ui.form import Form
from specgui.ui.models_tab import ModelsTab
from specgui.ui.notebook import Notebook
from specgui.ui.settings_panel import SettingsPanel
from specgui.ui.tab import Tab
from specgui.ui.transcript import Transcript
from specgui.ui.visit import Visit


class View:
    def __init__(self, visit: Visit, tab: Tab) -> None:
        self._visit, self._tab = visit, tab
        self._transcript, self._settings, self._models = Transcript(visit, tab), SettingsPanel(visit), ModelsTab(visit)
        self._lists: tuple[object, Parts] = None, {}
        self.draw_progress = self._transcript.draw_progress

    @property
    def model_state(self) -> object:
        host = self._visit.host
        current = host.current
        return host.status, current and (id(current), current.draft, current.awaited_draft, current.adapters)

    def unannounced(self) -> object:
        """What can change with no announcement: the model, and the work of another server in this data folder."""
        return self.model_state, self._visit.store.database.outside_changes()

    def draw(self) -> Parts:
        visit = self._visit
        parts = sharing.draw(visit) | model_panel.draw(visit)
        if self._models.is_offered:
            parts["=has-models"] = ["yes"]
        try:
            parts |= {"conversations": listing.render(visit, self._tab)} | Notebook(visit).draw() | self._draw_models()
            if visit.chat and not visit.store.get(visit.chat):
                return parts | {"=gone": ["yes"]}
            form, conversation = Form.of(visit), visit.conversation
            parts |= self._settings.draw(form) | self._transcript.draw(form.system_prompt)
            title = conversation.title if conversation else ""
            return parts | {"=title": [title], "=message": [visit.prepared.get("message") or ""]}
        except SpecguiError as error:
            return parts | {"history": [alert(str(error))]}

    def _draw_models(self) -> Parts:
        if not self._tab.models:
            return {}
        state = self.model_state, self._visit.site.removals
        # During a load, reading every tokenizer on the disk would slow it, and spoil its timings.
        if self._lists[0] != state and not self._visit.host.status.loading:
            lists = self._models.draw_lists() if self._models.is_offered else {}
            self._lists = state, model_panel.draw_choices(self._visit) | lists
        return self._lists[1] | (self._models.draw() if self._models.is_offered else {})

"""The notebook: plain text that the model continues, with no chat format. The user may type in it meanwhile."""

import threading
from contextlib import closing
from dataclasses import asdict

from specgui.events import Finished, Progress, Text
from specgui.serving.jobs import Job, Steps
from specgui.store.records import Figures, Record
from specgui.ui import speed
from specgui.ui.elements import Parts, alert, note, waiting
from specgui.ui.form import Form
from specgui.ui.visit import Visit

CHUNK_SECONDS = 0.3


class Run(Record):
    """The latest. Chunks are counted through all runs, so that a tab can say how many its text has in it."""

    first: int = 0
    chunks: list[str] = []
    figures: Figures | None = None
    notices: list[str] = []
    failure: str | None = None

    @property
    def count(self) -> int:
        return self.first + len(self.chunks)


class Notebook:
    def __init__(self, visit: Visit) -> None:
        self._visit, self._kept = visit, visit.desk("notebook")
        self.place = self._kept.place

    def type(self, text: str, seen: int) -> None:
        """What the model has written since the tab last looked is not typed over."""
        run = self._run
        self._kept.write({"text": text + "".join(run.chunks[max(0, seen - run.first) :])})

    def start(self) -> None:
        self._visit.service.jobs.start(self._visit.caller, self.place, self._write, self._end)

    def draw(self) -> Parts:
        job = self._visit.service.jobs.at(self.place)
        with self._visit.transaction():
            text, run = self._kept.get("text") or "", self._run
        said = [*map(note, run.notices), *([alert(run.failure)] if run.failure else [])]
        if job:
            said = [waiting("Writing" if run.chunks else "Reading the text")]
        elif run.figures:
            said.append(speed.render_line(run.figures))
        return {
            "=notebook": text.splitlines(keepends=True),
            "=notebook-seen": [str(run.count)],
            "=notebook-busy": ["yes"] if job else [],
            "notebook-stats": said,
        }

    @property
    def _run(self) -> Run:
        return Run.model_validate_json(self._kept.get("run") or "{}")

    def _write(self, cancel: threading.Event) -> Steps:
        visit, settings, run = self._visit, Form.of(self._visit).without_tools, Run(first=self._run.count)
        settings = settings.changed(n=1, stream_interval=max(settings.stream_interval, CHUNK_SECONDS))
        text = self._kept.get("text") or ""
        with closing(visit.service.generate(visit.caller, text, settings, cancel, is_chat=False)) as events:
            self._kept.write({"run": run.model_dump_json()})
            yield None
            for event in (event for event in events if not isinstance(event, Progress)):
                with visit.transaction():
                    if isinstance(event, Text):
                        run.chunks.append(event.text)
                        self._kept.write({"text": (self._kept.get("text") or "") + event.text})
                    elif isinstance(event, Finished):
                        run.figures, run.notices = Figures(**asdict(event.stats)), list(event.notices)
                    self._kept.write({"run": run.model_dump_json()})
                yield event

    def _end(self, job: Job) -> None:
        self._kept.write({"run": self._run.model_copy(update={"failure": job.failure}).model_dump_json()})

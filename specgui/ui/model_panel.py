"""The model and draft selectors, and the status line that follows a load."""

from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import gradio as gr

from specgui.model import catalog
from specgui.serving.access import Caller
from specgui.serving.service import Service
from specgui.ui.transcript import render_alert
from specgui.ui.widgets import QUIET, caller_of, for_owner, sent, warning_on_error

DRAFT_WORDS = ("auto", "none", "self")
Updates = dict[Any, Any]
Updater = Callable[[Caller], Updates]


class ModelPanel:
    def __init__(self, service: Service, status: Any) -> None:
        self._service, self._host, self._status = service, service.host, status
        self._model = gr.Dropdown(label="Model", allow_custom_value=True, elem_id="model")
        self._draft = gr.Dropdown(label="Draft", allow_custom_value=True, elem_id="draft")
        self._timer = gr.Timer(0.5, active=False)

    def wire(self, page: gr.Blocks, dependents: list[Any], update_them: Updater, list_models: Updater) -> None:
        """`dependents` are other components that change with the model, or list models too."""
        self._update_dependents, self._list_elsewhere = update_them, list_models
        self.outputs: list[Any] = [self._status, self._timer, self._model, self._draft, *dependents]
        page.load(self._show, None, self.outputs, **QUIET)
        self._status.act(self._catch_up, None, self.outputs, **QUIET)
        self._timer.tick(self._tick, None, self.outputs, **QUIET)
        self._model.input(self._choose_model, self._model, self.outputs, **QUIET)
        self._draft.input(self._choose_draft, self._draft, self.outputs, **for_owner("draft"))

    def refresh(self, caller: Caller) -> Iterator[Updates]:
        """The state, and then the lists. Those can take seconds, by when the state may have changed."""
        host, loading, (model, draft) = self._host, self._host.status.loading, self._selected()
        is_local_owner, can_change = caller.is_owner and not host.remote, not (loading or host.fixed)
        yield self._update_dependents(caller) | {
            self._status: self._describe(caller),
            self._timer: gr.Timer(active=self._is_changing()),
            self._model: gr.update(
                value=model or None,
                interactive=can_change and (caller.is_owner or bool(self._service.options.visitor_models)),
                info="Or type a Hugging Face id, a folder or a GGUF file." if is_local_owner else host.fixed,
            ),
            self._draft: gr.update(
                value=draft,
                interactive=can_change and is_local_owner,
                info=self._about_draft(),
            ),
        }
        if loading:  # reading every tokenizer on the disk would slow the load, and spoil its timings
            return
        suggested = catalog.SUGGESTED if is_local_owner else ()
        names = [*suggested, *self._service.models_for(caller), *filter(None, [model])]
        drafts = self._service.library.drafts() if is_local_owner else []
        labelled = ((f"{name} ({kind})", name) for name, kind in drafts)
        yield self._list_elsewhere(caller) | {
            self._model: gr.update(choices=list(dict.fromkeys(names))),
            self._draft: gr.update(choices=[*DRAFT_WORDS, *labelled]),
        }

    def _show(self, request: gr.Request) -> Iterator[Updates]:
        yield from self.refresh(caller_of(request))

    def _catch_up(self, event: gr.EventData, request: gr.Request) -> Iterator[Any]:
        yield from [gr.skip()] if sent(event, "seen") == [str(self._host.changes)] else self._show(request)

    def _tick(self, request: gr.Request) -> Iterator[Updates]:
        caller = caller_of(request)
        yield from [{self._status: self._describe(caller)}] if self._is_changing() else self.refresh(caller)

    def _choose_model(self, name: str | None, request: gr.Request) -> Iterator[Any]:
        name = (name or "").strip()
        if not name or (name == self._selected()[0] and (self._host.current or self._host.status.loading)):
            yield gr.skip()
            return
        with warning_on_error():
            self._service.load(caller_of(request), name, {})
        yield from self._show(request)

    def _choose_draft(self, name: str | None, request: gr.Request) -> Iterator[Any]:
        with warning_on_error():
            caller_of(request).require_owner("change the draft")
            if (name := (name or "").strip() or "auto") == self._selected()[1]:
                yield gr.skip()
                return
            self._service.load(caller_of(request), None, {"draft": name})
        yield from self._show(request)

    def _is_changing(self) -> bool:
        current = self._host.current
        return self._host.status.loading or bool(current and current.awaited_draft)

    def _about_draft(self) -> str:
        current, loader = self._host.current, self._host.loader
        if self._host.remote:
            return "The remote server chooses its draft."
        if not (current and loader):
            return ""
        if current.draft or current.awaited_draft:
            return f"Guesses come from lookup, and from this draft ({loader.draft_kind})."
        return "Guesses come from lookup alone."

    def _selected(self) -> tuple[str, str]:
        host = self._host
        if host.current and not host.status.loading:
            return host.current.model, host.options.draft
        model = host.wanted.model if host.status.loading or host.status.error else None
        return model or "", host.wanted.draft

    def _describe(self, caller: Caller) -> str:
        return f'<div data-changes="{self._host.changes}">{self._state(caller)}</div>'

    def _state(self, caller: Caller) -> str:
        """Errors can name paths, so only the owner sees them."""
        status, generator = self._host.status, self._host.current
        error = status.error if caller.is_owner else None
        if status.loading:
            value = "" if status.fraction is None else f' value="{status.fraction:.2f}"'
            activity = escape(status.activity) if caller.is_owner else "Loading a model"
            return f'<p class="state" role="status"><progress{value}></progress> {activity}</p>'
        if not generator:
            advice = " Choose a model under Settings." if caller.is_owner else ""
            return render_alert((error or "No model is loaded.") + advice)
        model, draft = (escape(short_name(name or "none")) for name in (generator.model, generator.draft))
        if awaited := generator.awaited_draft:
            draft = f"{escape(short_name(awaited))} (downloading)"
        adapters = f" · LoRA: {escape(', '.join(map(short_name, generator.adapters)))}" if generator.adapters else ""
        return (
            f'<p class="state ready" role="status">'
            f'<b data-tip="{escape(generator.description)}">{model}</b> <span>draft: {draft}{adapters}</span></p>'
            + render_alert(error or "")
            + "".join(f'<p class="note">{escape(notice)}</p>' for notice in generator.notices if caller.is_owner)
        )


def short_name(name: str) -> str:
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2]

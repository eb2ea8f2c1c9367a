"""The model and draft selectors, and the status line that follows a load."""

from collections.abc import Sequence
from html import escape

from specgui.serving.service import Service
from specgui.ui.elements import Parts, alert, button, icon, note, waiting
from specgui.ui.visit import Visit

DRAFT_WORDS = ("auto", "none", "self")


def draw(visit: Visit) -> Parts:
    host, caller, (model, draft) = visit.host, visit.caller, _selected(visit.service)
    is_local_owner, can_change = caller.is_owner and not host.remote, not (host.status.loading or host.fixed)
    may_choose = caller.is_owner or bool(visit.service.options.visitor_models)
    about = host.fixed or "Or type a Hugging Face id, a folder or a GGUF file, and press Enter." * is_local_owner
    pickers = [
        _picker("model", about, can_change and may_choose),
        _picker("draft", _about_draft(visit.service), can_change and is_local_owner),
    ]
    return {"status": _status(visit), "pickers": pickers, "=model": [model], "=draft": [draft]}


def draw_choices(visit: Visit) -> Parts:
    """These can take seconds."""
    service, is_local_owner = visit.service, visit.caller.is_owner and not visit.host.remote
    recommended = [offer.name for offer in service.library.recommended()] if is_local_owner else []
    names = dict.fromkeys(filter(None, [_selected(service)[0], *service.models_for(visit.caller), *recommended]))
    drafts = service.library.drafts() if is_local_owner else []
    return {
        "choices/model": _choices("model", [(name, "") for name in names]),
        "choices/draft": _choices("draft", [*((word, "") for word in DRAFT_WORDS), *drafts]),
    }


def choose_model(visit: Visit, name: str) -> None:
    host = visit.host
    if (name := name.strip()) and not (name == _selected(visit.service)[0] and (host.current or host.status.loading)):
        visit.service.load(visit.caller, name, {})


def choose_draft(visit: Visit, name: str) -> None:
    if (name := name.strip() or "auto") != _selected(visit.service)[1]:
        visit.service.load(visit.caller, None, {"draft": name})


def short_name(name: str) -> str:
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2]


def _picker(key: str, about: str, is_enabled: bool) -> str:
    """While it cannot be used it is read-only, since a disabled one would drop the focus."""
    return (
        f'<div class="picker" id="{key}" data-key="{key}"><label for="{key}-box">{key.capitalize()}</label><div>'
        f'<input id="{key}-box" role="combobox" data-shows="{key}" aria-controls="{key}-list" aria-expanded="false" '
        f'aria-autocomplete="list" autocomplete="off" spellcheck="false"{" readonly" * (not is_enabled)}>{icon("down")}'
        f'<div id="{key}-list" role="listbox" aria-label="{key.capitalize()}s" tabindex="-1" data-part="choices/{key}">'
        f'</div></div><p class="help">{escape(about)}</p></div>'
    )


def _choices(key: str, entries: Sequence[tuple[str, str]]) -> list[str]:
    return [
        f'<div role="option" id="{key}-choice-{index}" data-value="{escape(name)}">{escape(name)}'
        f"{f' <small>({escape(kind)})</small>' * bool(kind)}</div>"
        for index, (name, kind) in enumerate(entries)
    ]


def _about_draft(service: Service) -> str:
    current, loader = service.host.current, service.host.loader
    if service.host.remote:
        return "The remote server chooses its draft."
    if not (current and loader):
        return ""
    if current.draft or current.awaited_draft:
        return f"Guesses come from lookup, and from this draft ({loader.draft_kind})."
    return "Guesses come from lookup alone."


def _selected(service: Service) -> tuple[str, str]:
    host = service.host
    if (current := host.current) and not host.status.loading:
        return current.model, host.options.draft
    model = host.wanted.model if host.status.loading or host.status.error else None
    return model or "", host.wanted.draft


def _status(visit: Visit) -> list[str]:
    """Errors can name paths, so only the owner sees them."""
    status, generator, is_owner = visit.host.status, visit.host.current, visit.caller.is_owner
    error = status.error if is_owner else None
    if status.loading:
        doing = waiting(status.activity if is_owner else "Loading a model", status.fraction)
        return [f'<div class="state loading">{doing}{button("Cancel", "cancel-load") * is_owner}</div>']
    if not generator:
        return [alert((error or "No model is loaded.") + " Choose a model under Settings." * is_owner)]
    model, draft = (escape(short_name(name or "none")) for name in (generator.model, generator.draft))
    if awaited := generator.awaited_draft:
        draft = f"{escape(short_name(awaited))} (downloading)"
    adapters = f" · LoRA: {escape(', '.join(map(short_name, generator.adapters)))}" if generator.adapters else ""
    return [
        f'<p class="state ready" role="status">'
        f'<b data-tip="{escape(generator.description)}">{model}</b> <span>draft: {draft}{adapters}</span></p>',
        *([alert(error, "dismiss-error")] if error else []),
        *(note(notice) for notice in generator.notices if is_owner),
    ]

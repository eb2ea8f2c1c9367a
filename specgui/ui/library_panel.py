"""The list of conversations: open, search, rename, delete, export and import."""

from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from specgui.errors import InputError
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store import exchange
from specgui.text.messages import clean
from specgui.ui.chat import Chat
from specgui.ui.chat_panel import ChatPanel
from specgui.ui.session import Session
from specgui.ui.settings_panel import SettingsPanel
from specgui.ui.transcript import button
from specgui.ui.widgets import QUIET, discarding, live_html, sent, visiting, warning_on_error


class LibraryPanel:
    def __init__(self, service: Service, chat: Chat, state: gr.State) -> None:
        self._service, self._chat, self._state = service, chat, state
        self._new = gr.Button("New chat", size="md", elem_id="new-chat")
        self._search = gr.Textbox(
            label="Search chats",
            show_label=False,
            placeholder="Search chats",
            container=False,
            max_lines=1,
            elem_id="search",
        )
        self.listing = live_html("conversations", "followOtherTabs")
        with gr.Accordion("Export and import", open=False):
            self._exports = {
                ".md": gr.Button("Export as Markdown", size="sm"),
                ".json": gr.Button("Export as JSON", size="sm"),
            }
            self._import = gr.UploadButton("Import JSON or JSONL", size="sm", elem_id="import")
        # These carry values to and from page.js.
        self._remembered, self._download = gr.Textbox(visible=False), [gr.Textbox(visible=False) for _ in range(2)]

    def render(self, session: Session) -> str:
        entries = self._chat.store_of(session).listing(session.search, session.listed + 1)
        rows = "".join(
            f'<li data-id="{escape(key)}"{" aria-current=true" if key == session.conversation else ""}>'
            f"{button(escape(title), 'open', key)}"
            '<button data-local="rename" aria-label="Rename" title="Rename">✎</button>'
            '<button data-local="delete" aria-label="Delete" title="Delete">×</button></li>'
            for key, title in entries[: session.listed]
        )
        if not entries:
            return f'<p class="note">{"No chat matches." if session.search else "Your chats will be listed here."}</p>'
        more = f'<p class="more">{button("Show more", "more")}</p>' if len(entries) > session.listed else ""
        return f"<ul>{rows}</ul>{more}"

    def wire(self, page: gr.Blocks, panel: ChatPanel, settings: SettingsPanel) -> None:
        self._panel, self._settings, state = panel, settings, self._state
        outputs = [self.listing, *panel.outputs, *settings.components]
        page.load(
            self._resume, [state, self._remembered], outputs, js="(state) => [state, specgui.remembered()]", **QUIET
        )
        gr.on([self._new.click, panel.clear.click], self._begin, state, outputs, **QUIET)
        self.listing.act(self._act, state, outputs, trigger_mode="multiple", **QUIET)
        self._search.change(self._find, [state, self._search], self.listing, trigger_mode="always_last", **QUIET)
        self._import.upload(self._bring_in, [state, self._import], outputs, **QUIET)
        for suffix, export in self._exports.items():
            made = export.click(self._export, [gr.State(suffix), state], self._download, **QUIET)
            made.then(None, self._download, js="(name, text) => specgui.download(name, text)", **QUIET)

    def _resume(self, session: Session, key: str | None, request: gr.Request) -> Any:
        return self._open(visiting(session, request), key)

    def _begin(self, session: Session, request: gr.Request) -> Any:
        return self._open(visiting(session, request), None)

    def _open(self, session: Session, key: str | None) -> Any:
        """A new chat keeps the panel as it is; an old one brings its own settings back."""
        with warning_on_error():
            conversation = self._chat.store_of(session).get(key)
            session.open(conversation.id if conversation else None)
            updates = self._panel.updates(self._chat.redraw(session)) | {self.listing: self.render(session)}
            if conversation:
                updates |= self._settings.showing(session, Settings.parse(conversation.settings))
                updates[self._settings.system_prompt] = conversation.system_prompt
            elif session.defaults is None:
                updates |= self._settings.starting(session)
            return updates
        return gr.skip()

    def _act(self, session: Session, event: gr.EventData, request: gr.Request) -> Any:
        visiting(session, request)
        action, key, text = sent(event, "action", "id", "text")
        with warning_on_error():
            if action == "open":
                return self._open(session, key)
            if action == "catch-up":
                return self._panel.updates(self._chat.catch_up(session)) | {self.listing: self.render(session)}
            if action == "rename":
                self._chat.store_of(session).update(key, title=exchange.title_from(clean(text)))
            elif action == "more":
                session.listed += 200
            elif action == "delete":
                self._chat.store_of(session).delete(key)
                if key == session.conversation:
                    return self._open(session, None)
            return {self.listing: self.render(session)}
        return gr.skip()

    def _find(self, session: Session, words: str, request: gr.Request) -> str:
        visiting(session, request).search = clean(words or "")
        return self.render(session)

    def _bring_in(self, session: Session, path: str, request: gr.Request) -> Any:
        with warning_on_error(), discarding(path):
            self._service.allowance.count(visiting(session, request).caller)
            wholes = exchange.read_import(Path(path))
            self._chat.store_of(session).create(wholes)
            gr.Info(f"Imported {len(wholes):,} conversation{'s' if len(wholes) > 1 else ''}.", duration=4)
            return self._open(session, wholes[-1][0].id)
        return gr.skip()

    def _export(self, suffix: str, session: Session, request: gr.Request) -> tuple[str, str]:
        store = self._chat.store_of(visiting(session, request))
        with warning_on_error():
            if not (conversation := store.get(session.conversation)):
                raise InputError("There is nothing to export. Open a conversation first.")
            messages = store.messages(list(store.outline(conversation.id).parents))
            write = exchange.to_json if suffix == ".json" else exchange.to_markdown
            return exchange.file_name(conversation.title, suffix), write(conversation, messages)
        return "", ""

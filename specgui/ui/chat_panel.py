"""The chat's components, and the routing of the user's actions to `Chat`."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gradio as gr

from specgui.errors import InputError, SpecguiError
from specgui.store.attachments import MOST_FILES, read_attachment
from specgui.ui.chat import Changes, Chat
from specgui.ui.session import PAGE, Form, Session
from specgui.ui.settings_panel import SettingsPanel, Values
from specgui.ui.transcript import render_alert
from specgui.ui.widgets import QUIET, discarding, live_html, sent, visiting


class ChatPanel:
    def __init__(self, chat: Chat, state: gr.State) -> None:
        self._chat, self._state = chat, state
        with gr.Column(elem_id="chat"):
            history, live = live_html("history"), live_html("live")
        with gr.Column(elem_id="composer"):
            alert, files = gr.HTML(elem_id="alert", apply_default_css=False), live_html("files")
            self.message = gr.Textbox(
                label="Message",
                show_label=False,
                placeholder="Write a message",
                max_lines=8,
                container=False,
                autofocus=True,
                elem_id="message",
            )
            with gr.Row(elem_classes="toolbar"):
                self._attach = gr.UploadButton("Attach", file_count="multiple", size="sm", elem_id="attach")
                self._undo = gr.Button("Undo", size="sm", elem_id="undo")
                self.clear = gr.Button("Clear", size="sm", elem_id="clear")
                self._race = gr.Button("Race", size="sm", elem_id="race")
                self._lens = gr.Checkbox(label="Lens", container=False, elem_id="lens")
                self.think = gr.Checkbox(True, label="Think", container=False, visible=False, elem_id="think")
                self.tools = gr.Checkbox(True, label="Tools", container=False, visible=False, elem_id="tools")
                self._stop = gr.Button("Stop", size="sm", variant="stop", interactive=False, elem_id="stop")
                self._send = gr.Button("Send", size="sm", variant="primary", elem_id="send")
        stats = gr.HTML(elem_id="stats", apply_default_css=False)
        self._parts: dict[str, Any] = {
            "history": history,
            "live": live,
            "alert": alert,
            "files": files,
            "stats": stats,
            "message": self.message,
        }
        self.outputs = [*self._parts.values(), self._send, self._stop]
        self.speculation_tools = [self._race, self._lens, self.message]

    def lacking(self, reason: str) -> dict[Any, Any]:
        return {
            self._race: gr.update(interactive=False),
            self._lens: gr.update(interactive=False, value=False),
            self.message: gr.update(placeholder=f"Write a message. {reason}, so the lens and the race are off."),
        }

    def updates(self, changes: Changes) -> dict[Any, Any]:
        updates = {component: changes[name] for name, component in self._parts.items() if name in changes}
        if "busy" in changes:
            updates |= {
                self._send: gr.update(interactive=not changes["busy"]),
                self._stop: gr.update(interactive=changes["busy"]),
            }
        return updates

    def wire(
        self, settings: SettingsPanel, race_draft: gr.Checkbox, listing: Any, render_listing: Callable[[Session], str]
    ) -> None:
        state = self._state

        def run(values: Values, request: gr.Request, action: str, target: str = "", text: str = "") -> Iterator[Any]:
            session, text = visiting(values[state], request), text or values[self.message] or ""
            steps = self._perform(session, lambda: settings.read(values), action, target, text, values[race_draft])
            try:
                with closing(steps):
                    for changes in steps:
                        listed = {listing: render_listing(session)} if "listing" in changes else {}
                        yield self.updates(changes) | listed
            except SpecguiError as error:
                saved = {} if session.is_busy or isinstance(error, InputError) else self._recover(session)
                yield self.updates(saved | {"alert": render_alert(str(error))})
                yield self.updates({"busy": session.is_busy})

        def doing(action: str) -> Callable[..., Iterator[Any]]:
            def handler(values: Values, request: gr.Request) -> Iterator[Any]:
                yield from run(values, request, action)

            return handler

        def act(values: Values, event: gr.EventData, request: gr.Request) -> Iterator[Any]:
            action, target, text = sent(event, "action", "id", "text")
            yield from run(values | {self.message: ""}, request, action, target, text)  # type: ignore[operator]

        wiring: dict[str, Any] = {
            "inputs": {state, self.message, race_draft, *settings.components},
            "outputs": [*self.outputs, listing],
            "trigger_mode": "multiple",
            **QUIET,
        }
        gr.on([self._send.click, self.message.submit], doing("send"), **wiring)
        self._undo.click(doing("undo"), **wiring)
        self._race.click(doing("race"), **wiring)
        for name in ("history", "live", "files"):
            self._parts[name].act(act, **wiring)
        self._stop.click(Session.stop, state, **QUIET)
        self._attach.upload(self._add_files, [state, self._attach], self.outputs, **QUIET)
        self._lens.input(self._toggle_lens, [state, self._lens], self.outputs, **QUIET)

    def _perform(
        self, session: Session, form: Callable[[], Form], action: str, target: str, text: str, race_draft: bool
    ) -> Generator[Changes, None, None]:
        chat = self._chat
        match action:
            case "send":
                yield from chat.send(session, form(), text)
            case "example":
                for changes in chat.send(session, form(), text):
                    yield {name: value for name, value in changes.items() if name != "message"}
            case "edit":
                yield from chat.edit(session, form(), target, text)
            case "regenerate":
                yield from chat.regenerate(session, form(), target)
            case "continue":
                yield from chat.continue_reply(session, form(), target)
            case "allow" | "deny":
                yield from chat.answer_call(session, form(), target, action == "allow")
            case "replay":
                yield from chat.replay(session, target)
            case "race":
                yield from chat.race(session, form(), race_draft)
            case "prompt":
                yield chat.show_prompt(session, target)
            case "switch":
                yield chat.switch(session, target or None)
            case "undo":
                yield chat.undo(session, text)
            case "earlier":
                session.shown += 5 * PAGE
                yield {"history": chat.redraw(session)["history"]}
            case "detach":
                session.attachments = [file for index, file in enumerate(session.attachments) if str(index) != target]
                yield {"files": chat.render_files(session), "alert": ""}
            case "dismiss":
                session.open(session.conversation)
                yield {"live": "", "busy": False}

    def _recover(self, session: Session) -> Changes:
        """After a failure in mid-reply, show what was saved of it."""
        try:
            return self._chat.redraw(session)
        except SpecguiError:
            return {}

    def _add_files(self, session: Session, paths: list[str], request: gr.Request) -> Any:
        visiting(session, request)
        faults = []
        with discarding(*paths):
            for path in paths:
                try:
                    if len(session.attachments) >= MOST_FILES:
                        raise InputError(f"{Path(path).name} was left out: a message takes {MOST_FILES} files at most.")
                    file = read_attachment(Path(path))
                    session.attachments.append((file, self._chat.token_cost(file.text)))
                except SpecguiError as error:
                    faults.append(str(error))
        return self.updates({"files": self._chat.render_files(session), "alert": render_alert(" ".join(faults))})

    def _toggle_lens(self, session: Session, on: bool, request: gr.Request) -> Any:
        visiting(session, request).lens = on
        return self.updates({"history": self._chat.redraw(session)["history"]})

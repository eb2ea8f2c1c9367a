"""Starts the server: the page, with the API's routes beside it."""

import contextlib
import io
import logging

import gradio as gr
from starlette.middleware import Middleware

from specgui.api.gate import Gate
from specgui.api.routes import routes
from specgui.errors import SpecguiError
from specgui.runtime.runner import MOST_REPLIES
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.conversations import Conversations
from specgui.store.presets import Presets
from specgui.system.files import data_folder, shipped_folder
from specgui.ui import gradio_internals, sharing
from specgui.ui.doors import Doors
from specgui.ui.markup import Markup
from specgui.ui.page import build_page
from specgui.ui.routes import PageRoutes
from specgui.ui.undoing import Undoing
from specgui.ui.visit import Site

log = logging.getLogger(__name__)

OPEN_ROUTES = (*gradio_internals.OPEN_ROUTES, "/login", "/logout", "/unlock", "/page/*")


def launch(service: Service, flags: Settings, system_prompt: str) -> gr.Blocks:
    options, access = service.options, service.access
    folder, assets = data_folder(options.data_dir), shipped_folder("assets")
    presets = Presets(folder)
    warnings = presets.faults()
    try:
        store = Conversations(folder)
    except SpecguiError as error:
        store = Conversations(None)
        warnings.append(f"{error} Until then, new conversations are not saved; export any that you want to keep.")
    for warning in warnings:
        log.warning("%s", warning)
    gradio_internals.ignore_dropped_loops()
    site = Site(service, store, presets, flags, system_prompt, warnings, Markup(), Undoing())
    page = build_page(site)
    ours, style = PageRoutes(site, page.layout_in_brief), (assets / "page/page.css").read_text("utf-8")
    facts = {"build": ours.build, "katex": " ".join(gradio_internals.katex_files())}
    metas = "".join(f'<meta name="specgui-{name}" content="{value}">' for name, value in facts.items())
    middleware = [Middleware(Gate, service, OPEN_ROUTES), Middleware(Doors, access)]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        page.launch(
            server_name=options.host,
            server_port=options.port,
            share=options.share,  # always given, or GRADIO_SHARE could open a link
            ssr_mode=False,  # its proxy does not forward /v1
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            quiet=True,
            prevent_thread_lock=True,
            max_threads=MOST_REPLIES + 64,  # each waiting reply holds one, and Stop must still get through
            blocked_paths=[str(folder)],
            app_kwargs={"routes": [*routes(service), *ours.routes()], "middleware": middleware},
            theme=_theme(),
            favicon_path=assets / "logo.svg",
            # In the head, because Gradio rewrites the selectors of `css`.
            head=f"{metas}<style>{style}</style>",
        )
    page.serve_own_scripts()
    page.leave_origins_to_gate(lambda request: not access.is_public or request.headers.get("origin") in access.origins)
    if page.share_url:
        site.share_link = sharing.render_link(page.share_url)
        service.changes.announce()
    elif options.share:
        reason = " ".join(said.getvalue().split()).removeprefix("Could not create share link.").strip()
        log.warning("The share link could not be opened, so only the address below is served. %s", reason[:600])
    return page


def _theme() -> gr.themes.Base:
    # The system's fonts, so that the page needs nothing from another host.
    sans, mono = ("system-ui", "sans-serif"), ("ui-monospace", "monospace")
    return gr.themes.Base(primary_hue="blue", neutral_hue="zinc", radius_size="lg", font=sans, font_mono=mono).set(
        button_primary_background_fill="*primary_600",
        button_secondary_background_fill="*neutral_100",
        button_secondary_background_fill_hover="*neutral_200",
        button_secondary_background_fill_dark="*neutral_700",
        button_secondary_background_fill_hover_dark="*neutral_600",
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*neutral_700",
    )

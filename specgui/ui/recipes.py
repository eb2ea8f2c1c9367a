"""From the side panel's values to the recipe of a reply."""

from specgui.serving.access import Caller
from specgui.serving.service import Service
from specgui.serving.toolbox import Toolbox
from specgui.settings import Settings
from specgui.store.records import Recipe
from specgui.text.messages import Message
from specgui.ui import calls
from specgui.ui.replaying import NOT_BEGUN
from specgui.ui.session import Form

NOT_IN_RECIPES = {"profile", "model", "draft"}


def toolbox_of(service: Service, caller: Caller) -> Toolbox | None:
    return service.toolbox if caller.is_owner else None


def with_tools(service: Service, caller: Caller, settings: Settings) -> Settings:
    if not (toolbox := toolbox_of(service, caller)):
        return settings
    typed = [tool for tool in settings.tools if not toolbox.has(tool["function"]["name"])]
    return settings.changed(tools=[*typed, *toolbox.tools])


def recipes_from(
    service: Service, caller: Caller, form: Form, begun: Message = NOT_BEGUN, rounds: int = 0
) -> list[Recipe]:
    settings, toolbox = with_tools(service, caller, form.settings), toolbox_of(service, caller)
    notices = toolbox.faults if toolbox and settings.tool_choice != "none" else []
    if rounds >= calls.MOST_ROUNDS:
        settings, notices = settings.changed(tool_choice="none"), [calls.LAST_ROUND]
    elif rounds and settings.requires_call:  # it has made the call that it had to
        settings = settings.changed(tool_choice="auto")
    recipes = recipes_for(service, form.system_prompt, settings, begun)
    return [recipe.model_copy(update={"notices": [*notices]}) for recipe in recipes]


def recipes_for(service: Service, system_prompt: str, chosen: Settings, begun: Message) -> list[Recipe]:
    generator, settings = service.host.generator(), chosen.seeded().model_dump(mode="json")
    options = service.host.options.model_dump(mode="json", exclude_defaults=True, exclude=NOT_IN_RECIPES)
    recipe = Recipe(
        model=generator.model,
        draft=generator.draft,
        backend=generator.description,
        options=options,
        settings=settings,
        system_prompt=system_prompt,
        begun=begun.text,
        begun_reasoning=begun.reasoning,
    )
    return [recipe.model_copy(update={"sample": sample}, deep=True) for sample in range(chosen.n)]

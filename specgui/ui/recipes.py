"""From the side panel's values to the recipe of a reply."""

from specgui.errors import InputError
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.records import Recipe, StoredMessage
from specgui.text.messages import Message
from specgui.ui import calls
from specgui.ui.form import Form
from specgui.ui.replaying import NOT_BEGUN
from specgui.ui.visit import Visit

NOT_IN_RECIPES = {"profile", "model", "draft"}


def recipe_of(visit: Visit, reply: StoredMessage) -> Recipe:
    """To be used again."""
    if not reply.recipe:
        raise InputError("This message was not generated here, so it has no prompt or seed.")
    if reply.recipe.model != visit.host.generator().model:
        raise InputError(f"This reply was written by {reply.recipe.model}. Choose that model first.")
    return reply.recipe


def recipes_from(visit: Visit, form: Form, begun: Message = NOT_BEGUN, rounds: int = 0) -> list[Recipe]:
    settings = form.settings
    if toolbox := visit.toolbox:
        typed = [tool for tool in settings.tools if not toolbox.has(tool["function"]["name"])]
        settings = settings.changed(tools=[*typed, *toolbox.tools])
    notices = toolbox.faults if toolbox and settings.tool_choice != "none" else []
    if rounds >= calls.MOST_ROUNDS:
        settings, notices = settings.changed(tool_choice="none"), [calls.LAST_ROUND]
    elif rounds and settings.requires_call:  # it has made the call that it had to
        settings = settings.changed(tool_choice="auto")
    recipes = recipes_for(visit.service, form.system_prompt, settings, begun)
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

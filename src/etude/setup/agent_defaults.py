"""Settings of the agent that follow from the data, the tasks and the model, unless the recipe has them."""

from pathlib import Path

from etude.agents.settings import AGENTS
from etude.config import raw
from etude.config.overrides import same_component
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.run_as_model import RUN_NOTE
from etude.config.sections import NO_ENV
from etude.data.chats.summary import Summary
from etude.data.tasks.sources import Tasks
from etude.setup.form_differences import more_than_a_call, tools_in
from etude.setup.reply_cap import with_reply_cap
from etude.setup.stage_data import StageData
from etude.store.run_folder import RunFolder


def with_agent_defaults(recipe: Recipe, tasks: Tasks, stage_data: StageData | None = None) -> Recipe:
    if not stage_data:
        return with_reply_cap(_with_form(recipe, None), tasks)
    return with_reply_cap(_with_form(recipe, stage_data.summary), tasks, stage_data.with_longest_replies())


def _with_form(recipe: Recipe, summary: Summary | None) -> Recipe:
    """Gives a built-in agent the form of the data, or else of the run that its model came from.

    What the recipe sets stays. A run's own recipe lists `hide_tools`, and so keeps its way of answering.
    """
    trained = _settings_beside(Path(recipe.model.adapter or recipe.model.name))
    recipe, agent = _with_chat_format(recipe, trained), recipe.agent
    if agent.name not in AGENTS or agent.name == "capture":
        return recipe
    found = _of_the_model(recipe, trained)
    if summary and recipe.data.form != "file":
        found |= _of_the_data(recipe, summary)
    settled = set(agent.model_fields_set)
    if "hide_tools" in settled or agent.tool_choice == "required":
        settled |= {"tool_choice", "hide_tools"}
    known = type(agent).model_fields.keys() - settled
    update = {key: value for key, value in found.items() if key in known}
    return recipe.model_copy(update={"agent": agent.model_copy(update=update)})


def _of_the_data(recipe: Recipe, summary: Summary) -> dict[str, object]:
    found: dict[str, object] = {}
    systems = [system for system in summary.systems if system]
    if len(systems) == 1 and recipe.data.form == "auto":
        found["system"] = systems[0]
    named = tools_in(summary)
    if not named and recipe.data.form == "auto":
        return found
    if more_than_a_call(summary):
        found["tool_choice"] = "auto"
    # A run on data alone may be evaluated in `env=tools` later.
    for_words = getattr(recipe.env.target, "_tool_for_words", None) if recipe.has_env else "answer"
    if summary.in_words and for_words and for_words not in named:
        found["hide_tools"] = (for_words,)
    return found


def _with_chat_format(recipe: Recipe, trained: RawSettings) -> Recipe:
    unset = {"chat_format", "load_as", "image_tiles"} - recipe.model.model_fields_set
    update = {key: value for key, value in trained.get("model", {}).items() if key in unset}
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=update)})


def _of_the_model(recipe: Recipe, trained: RawSettings) -> dict[str, object]:
    """A system prompt belongs to its environment, so another environment does not get it."""
    agent = trained.get("agent", {})
    found = {"tool_choice": agent.get("tool_choice"), "hide_tools": tuple(agent.get("hide_tools", ()))}
    if (env := raw.get(trained, "env", "name")) == NO_ENV or same_component(env, recipe.env.name):
        found["system"] = agent.get("system")
    return {key: value for key, value in found.items() if value}


def _settings_beside(model: Path) -> RawSettings:
    """Those of an export, or of the run whose adapter it is."""
    if model.name == "adapter" and (model.parent / "run.json").is_file():
        return RunFolder(model.parent).recipe()
    if (noted := model / RUN_NOTE).is_file():
        return _settings_beside(Path(noted.read_text("utf-8"), "adapter"))
    return raw.exported_with(model)

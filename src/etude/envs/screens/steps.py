"""UI-R1's task: one action for a screenshot and an instruction, scored by rule against its label."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, NonNegativeInt

from etude.core.calls import parse_json
from etude.core.env import Env, Observation, Step
from etude.core.fields import DataPath
from etude.core.images import clean_images, opened
from etude.core.policy import Message
from etude.core.task import Task
from etude.data.files.cells import value_in
from etude.envs.screens.tags import answer_in, tagged_pattern
from etude.envs.tasks.fields import field_of, request_of, with_opening
from etude.envs.web.miniwob import POINT, MiniWob, coarse, percent
from etude.utils.errors import UsageError

KINDS = ("click", "scroll", "open_app", "input_text", "navigate_back")
_FAR = 1e6
_HOW = "Reply <think>...</think><answer>ACTION</answer>. A click is: click X Y, in percent of the screen."


class Label(NamedTuple):
    """`box` is left, top, right and bottom, in percent of the screen, so that resizing changes nothing."""

    kind: str
    box: tuple[float, ...] = ()


def rule_reward(reply: str, label: Label) -> dict[str, float]:
    """A right action that is no click also earns the click's part."""
    answer = answer_in(reply)
    action = reply if answer is None else answer
    found = re.search(rf"\b({'|'.join(KINDS)})\b(?: (\d{{1,3}}) (\d{{1,3}}))?", action)
    right = placed = bool(found and found[1] == label.kind)
    if found and right and label.box:
        left, top, end, bottom = label.box
        placed = bool(found[2]) and left <= int(found[2]) <= end and top <= int(found[3]) <= bottom
    return {"type": right, "click": placed, "format": answer is not None}


class ScreenSteps(Env):
    """UI-R1: one action for a screenshot, paid 1 each for its type, its place and its format.

    A task has an `image`, a `task`, and a `gt` with an `action_type`. A click has a `bbox` in pixels, or `x`
    and `y`. Replies are `<think>...</think><answer>...</answer>`, with coordinates in percent of the screen.

    Args:
        level: Without tasks, the MiniWoB page that gives the screenshots. It needs what `miniwob` does.
        folder: Where the tasks' images are.
        tolerance: How far from `x` and `y` a click still counts, in percent of the screen.
        think_chars: The most characters in the thought of a constrained reply.
        constrain: With `false` the reply is free text, and its form has to be learned.
    """

    _defaults: ClassVar = {"concurrency": 16}

    _takes_reply_ids = True

    def __init__(
        self,
        level: str = "click-button",
        folder: DataPath = ".",
        tolerance: Annotated[float, Field(gt=0, le=100)] = 14.0,
        think_chars: NonNegativeInt = 0,
        constrain: bool = True,
    ) -> None:
        self._level, self._folder, self._tolerance = level, Path(folder), tolerance
        self._think, self._constrain = think_chars, constrain

    def reset(self, task: Task) -> Observation:
        request, image, self._label = self._read(task) if task.data else self._from_miniwob(task)
        self._aim = self._label.box if task.data else coarse(self._label.box)
        actions = "|".join([f"click {POINT}", *(f"{kind}( [^<]{{1,60}})?" for kind in KINDS[1:])])
        regex = tagged_pattern(actions, self._think) if self._constrain else None
        seen = Observation(f"{_HOW}\n{request[-1]['content']}", regex=regex, images=[image])
        return with_opening(seen, request)

    def step(self, action: str, reply_ids: Sequence[int] = (), thought: str = "") -> Step:
        parts = rule_reward(thought + action, self._label)
        return Step(Observation("Done."), parts, done=True, success=all(parts.values()))

    def expert(self) -> str:
        kind, box = self._label.kind, self._aim
        return f"<think></think><answer>{kind}{f' {percent(box)}' if box else ''}</answer>"

    def _from_miniwob(self, task: Task) -> tuple[list[Message], str, Label]:
        page = MiniWob(self._level, view="screenshot")
        try:
            (image,), (goal, box) = page.reset(task).images, page.target()
        finally:
            page.close()
        if not box:
            raise UsageError(f"The first action of MiniWoB's {self._level} is not known to be a click.")
        return [{"role": "user", "content": goal}], image, Label("click", box)

    def _read(self, task: Task) -> tuple[list[Message], str, Label]:
        file, given = self._folder / str(field_of(task, ["image"])), field_of(task, ["gt"])
        truth = value_in(given)
        # UI-R1's records have no id, so it is the screenshot that finds one in its file.
        where = f"Task {task.id} ({file.name:.80}) has the gt {given!r:.120}"
        kind = str(truth.get("action_type")).strip().lower() if isinstance(truth, dict) else ""
        if kind not in KINDS:
            raise UsageError(f"{where}, but needs an action_type, one of {', '.join(KINDS)}.")
        try:
            (image,) = clean_images([file])
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Task {task.id}: cannot read the screenshot {file}. See env.folder. {error}"
            ) from None
        box = self._box(where, truth, *opened(image).size) if kind == "click" else ()
        return request_of(task, pictures=False), image, Label(kind, box)

    def _box(self, where: str, truth: dict[str, Any], width: int, height: int) -> tuple[float, ...]:
        given = truth.get("bbox") or [truth.get("x"), truth.get("y")] * 2
        given = [parse_json(v) if isinstance(v, str) else v for v in given] if isinstance(given, list) else []
        if len(given) != 4 or any(type(v) not in (int, float) for v in given):
            raise UsageError(f"{where}, but a click needs x and y, or a bbox of four numbers.")
        left, top, right, bottom = given
        shares = all(0 <= value <= 1 for value in given) and any(value % 1 for value in given)
        # A box may stick out, but no click could earn one that lies outside or is turned inside out.
        if shares or not (_meets(left, right, width) and _meets(top, bottom, height)):
            raise UsageError(
                f"{where}, but a click must be in pixels of its {width}x{height} screenshot. "
                "A bbox is left, top, right and bottom."
            )
        edges = (100 * left / width, 100 * top / height, 100 * right / width, 100 * bottom / height)
        margin = 0 if truth.get("bbox") else self._tolerance
        return tuple(edge + margin * sign for edge, sign in zip(edges, (-1, -1, 1, 1), strict=True))


def _meets(low: float, high: float, size: int) -> bool:
    return -_FAR < low <= high < _FAR and high >= 0 and low <= size

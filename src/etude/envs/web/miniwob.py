"""MiniWoB++'s pages in a real browser, told as a list of elements or shown as a screenshot."""

import base64
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat

from etude.core.calls import dump
from etude.core.env import Env, Observation, Step, invalid
from etude.core.task import Task
from etude.envs.games.splits import draw_for
from etude.envs.runtime.resources import shared
from etude.envs.web.browser import Browsers
from etude.utils.errors import require_known
from etude.utils.extras import need
from etude.utils.text import any_of

_PAGE = Path(__file__).with_name("page.js").read_text()
# A page would end the episode after ten seconds, which a slow model must not be blamed for.
_START = """
core.EPISODE_MAX_TIME = 1e9;
if (window.jQuery) jQuery.fx.off = true;
document.body.style.caretColor = "transparent";
WOB_DATA_MODE = arguments[1];
Math.seedrandom(arguments[0]);
core.startEpisodeReal();
"""
WIDTH, HEIGHT = 160, 210
POINT = "[0-9]{2} [0-9]{2}"
Box = tuple[float, ...]
_EXPERT_LEVELS = ("click-test", "click-button", "click-link", "enter-text", "login-user")


class MiniWob(Env):
    """A small web task in Chromium: click, type and select by element number. Pays the page's raw reward.

    Needs the extra `miniwob`, Chromium and its driver. `env.concurrency` is the number of browsers. Actions
    are `click N`, `type N TEXT` and `select N OPTION`, so levels that need dragging cannot be won. The clock
    is off, and a mistake pays 0. Starting pages are held out. The expert knows click-test, click-button,
    click-link, enter-text and login-user.

    Args:
        level: The name of a MiniWoB++ page.
        settle: Seconds to wait after an action, for animated pages.
        view: With `screenshot`, actions are `click X Y` in two-digit percent of the screen, and `type TEXT`.
    """

    _defaults: ClassVar = {"max_turns": 10, "concurrency": 4}

    def __init__(
        self,
        level: str = "click-button",
        settle: NonNegativeFloat = 0.0,
        view: Literal["text", "screenshot"] = "text",
    ) -> None:
        self._by_sight = view == "screenshot"
        package = Path(need("miniwob", "miniwob").__file__).parent
        pages = {page.stem: page for page in package.glob("html/miniwob/*.html")}
        require_known(level, pages, "MiniWoB has no level")
        self._level, self._url, self._settle = level, pages[level].as_uri(), settle
        self._browsers = shared(Browsers, "miniwob")
        self._browser, self._sound = self._browsers.take(), True

    def reset(self, task: Task) -> Observation:
        def generate(seed: int) -> Observation:
            self._browser.get(self._url)
            self._browser.execute_script(_START, seed, task.split)
            while not self._browser.execute_script("return WOB_TASK_READY"):
                time.sleep(0.05)
            return self._observe()

        def content(seen: Observation) -> str:
            boxes = [element["box"] for element in self._page["elements"]]
            return seen.text + dump(boxes) if self._by_sight else seen.text

        with self._using():
            seen = draw_for(task, generate, content)
            return self._look() if self._by_sight else seen

    def step(self, action: str) -> Step:
        with self._using():
            if not (arguments := self._parsed(action.strip())):
                return invalid((self._look if self._by_sight else self._observe)("That is not an action.\n"))
            self._browser.execute_script(_PAGE, *arguments)
            time.sleep(self._settle)
            seen = self._observe()
            seen = self._look() if self._by_sight and not self._page["done"] else seen
        # A page pays -1 for a mistake, which would teach an agent to wait for the turn limit.
        done, reward = self._page["done"], self._page["reward"]
        return Step(seen, max(reward, 0.0), done, reward >= 1)

    def expert(self) -> str | None:
        """For a few levels: types the goal's quoted words into the fields and submits, or clicks them."""
        element, word = self._next()
        if not element:
            return None
        if self._by_sight:
            return (
                f"type {word}"
                if word and element["focused"]
                else f"click {percent(coarse(self.target()[1]))}"
            )
        return f"type {element['ref']} {word}" if word else f"click {element['ref']}"

    def target(self) -> tuple[str, Box]:
        """The goal, and the edges in percent of what the expert would use next."""
        element, sizes = self._next()[0], (WIDTH, HEIGHT) * 2
        edges = zip(element["box"], sizes, strict=True) if element else ()
        return self._page["goal"], tuple(100 * edge / size for edge, size in edges)

    def _next(self) -> tuple[dict[str, Any] | None, str | None]:
        quoted, elements = re.findall(r'"([^"]*)"', self._page["goal"]), self._page["elements"]
        fields = [e for e in elements if e["typed"] and not self._level.startswith("click")]
        for element, word in zip(fields, quoted, strict=False):
            if element["value"] != word:
                return element, word
        clickable = [e for e in elements if e["tag"] in ("button", "span")]
        buttons = [e for e in clickable if fields or not quoted or e["text"] in quoted]
        return buttons[0] if buttons and self._level in _EXPERT_LEVELS else None, None

    def _parsed(self, action: str) -> tuple[Any, ...] | None:
        verb, number, text = [*action.split(" ", 2), "", ""][:3]
        if not self._by_sight:
            known = action in self._listed or (verb == "type" and number in self._fields)
            return (verb, int(number), text) if known else None
        if re.fullmatch(f"click {POINT}", action):
            return "point", [WIDTH * int(number) / 100, HEIGHT * int(text) / 100]
        return ("keys", 0, action.removeprefix("type ")) if verb == "type" and self._fields else None

    def _look(self, notice: str = "") -> Observation:
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": HEIGHT, "scale": 1}
        capture = self._browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": clip})
        shot = base64.b64decode(capture["data"])
        forms, regex = "click X Y in percent of the screen", f"click {POINT}"
        if self._fields:
            forms, regex = f"{forms}, or type TEXT", f"{regex}|type [^\\n]+"
        return Observation(f"{notice}{self._page['goal']}\nReply with: {forms}", regex=regex, images=[shot])

    def close(self) -> None:
        self._browsers.give_back(self._browser, self._sound)

    @contextmanager
    def _using(self) -> Iterator[None]:
        """A browser that failed or hung in a call is not lent again."""
        self._sound = False
        yield
        self._sound = True

    def _observe(self, notice: str = "") -> Observation:
        self._page = self._browser.execute_script(_PAGE)
        if self._page["done"]:
            return Observation("The task has ended.")
        elements = self._page["elements"]
        self._fields = [str(e["ref"]) for e in elements if e["typed"]]
        self._listed = [f"click {e['ref']}" for e in elements if e["ref"] > 0]
        selections = [f"select {e['ref']} {option}" for e in elements for option in e["options"]]
        self._listed += selections
        offered = {"click N": True, "type N TEXT": self._fields, "select N OPTION": selections}
        forms = ", ".join(form for form, applies in offered.items() if applies)
        text = "\n".join([notice + self._page["goal"], *map(_line, elements), f"Reply with: {forms}"])
        if not self._fields:
            return Observation(text, self._listed)
        return Observation(text, regex=f"{any_of(self._listed)}|type ({'|'.join(self._fields)}) [^\\n]*")


def percent(box: Box) -> str:
    """Its centre, as a click names it."""
    left, top, right, bottom = box
    return " ".join(f"{min(max(round(edges / 2), 0), 99):02d}" for edges in (left + right, top + bottom))


def coarse(box: Box) -> Box:
    """The cell of a ten by ten grid that has the box's centre, unless the cell's own centre misses the box.

    No model can see the last digit of an exact centre, so imitating that would mostly add noise.
    """
    left, top, right, bottom = box
    x, y = ((low + high) // 20 * 10 for low, high in ((left, right), (top, bottom)))
    return (x, y, x + 10, y + 10) if left + 1 < x + 5 < right - 1 and top + 1 < y + 5 < bottom - 1 else box


def _line(element: dict[str, Any]) -> str:
    if element["ref"] < 0:
        return element["text"]
    text = element["text"] and dump(element["text"])
    value = "" if element["value"] is None else f"value={dump(element['value'])}"
    options = f"options={dump(element['options'])}" if element["options"] else ""
    words = [f"[{element['ref']}]", element["tag"], element["name"], text, value, options]
    return " ".join(filter(None, words))

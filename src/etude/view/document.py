"""The viewer's one page, which fetches nothing from elsewhere, and a report that holds its own data."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etude.core.task import Split
from etude.store.outputs import Output
from etude.utils.credentials import masked
from etude.utils.errors import RunError
from etude.view.library import Library, spread
from etude.view.sources import Sources

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom", "address", "source", "charts", "curves", "episode", "tree", "episodes", "diagnosis", "app")
_OPENING = '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Etude</title>'
REPORT_STEPS, REPORT_EPISODES, REPORT_DIFFERENCES = 5, 64, 16
REPORTS = Output("a report of Etude's", lambda content: content[: len(_OPENING)] == _OPENING.encode())


def document(data: object = None) -> str:
    """Its policy allows only its own script, so that markup which slipped through could do nothing."""
    script = "\n".join((_PAGE / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    embedded = json.dumps(data).replace("<", "\\u003c")
    return (
        f'{_OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<style>{(_PAGE / 'style.css').read_text(encoding='utf-8')}</style></head><body>"
        f'<script type="application/json" id="data">{embedded}</script><script>{script}</script>'
        "</body></html>"
    )


def report(sources: Sources, warn: Callable[[str], None]) -> str:
    """With the first episodes of a few steps, and the last evaluation's diagnosis against the first."""
    data, present = [], sources.present()
    for overview in sources.overviews():
        own: dict[str, Any] = {"overview": overview, "episodes": [], "diagnosis": None}
        if overview.get("state") != "unreadable" and overview["id"] in present:
            own |= _sample(Library(present[overview["id"]]), warn)
        data.append(own)
    return document(_without_credentials(data))


def _without_credentials(value: object, name: str = "") -> object:
    """Runs of earlier releases hold their errors as they were raised."""
    if isinstance(value, dict):
        return {key: _without_credentials(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_credentials(item, name) for item in value]
    if isinstance(value, str) and (name in ("error", "message") or value.startswith("Error")):
        return masked(value)
    return value


def _sample(library: Library, warn: Callable[[str], None]) -> dict[str, Any]:
    held_out, episodes, diagnosis = spread(library.steps("test"), 2), [], None
    examples: list[int] = []
    with _passing_over_damage(warn):
        if held_out:
            found = library.diagnosis(held_out[-1], library.held_out(held_out[0]) if held_out[1:] else None)
            differing = found.differences.tasks[:REPORT_DIFFERENCES] if found.differences else []
            examples = [group.rows[0] for group in found.failures] + [each.ours.row for each in differing]
            diagnosis = asdict(found)
    steps: dict[Split, list[int]] = {"train": spread(library.steps("train"), REPORT_STEPS), "test": held_out}
    for split, own in steps.items():
        for step in reversed(own):
            with _passing_over_damage(warn):
                wanted = [*range(REPORT_EPISODES), *(examples if split == "test" else ())]
                count = library.count(split, step)
                episodes += library.groups(split, step, [row for row in wanted if row < count])
    return {"episodes": episodes, "diagnosis": diagnosis}


@contextmanager
def _passing_over_damage(warn: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except (RunError, ValueError) as error:
        warn(f"Left out of the report: {error}")

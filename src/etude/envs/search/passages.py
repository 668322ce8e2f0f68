"""Passages as corpora and HotpotQA's tasks hold them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from etude.core.task import Fields, Task
from etude.data.files.cells import is_given, value_in
from etude.utils.errors import UsageError


class Passage(NamedTuple):
    title: str
    text: str


def passages_in(record: object) -> list[Passage]:
    """The paragraphs of a HotpotQA record, or the one passage that a record is. Raises ValueError."""
    if isinstance(record, str):
        return [Passage("", record)]
    if not isinstance(record, Mapping):
        return []
    fields = Fields({name: value for name, value in record.items() if is_given(value)})
    title = str(fields.get("title", ""))
    if context := fields.get("context"):
        return [Passage(own or title, text) for own, text in _paragraphs(context)]
    if contents := fields.get("contents"):  # Search-R1's corpus has the title, in quotes, on a first line.
        first, _, text = str(contents).partition("\n")
        return [Passage(first.strip('"'), text) if text else Passage(title, first)]
    text = fields.get("text")
    return [Passage(title, _joined(text) if _are_texts(text) else str(text))] if text else []


def _paragraphs(context: Any) -> list[Passage]:
    if isinstance(context, str):
        with suppress(ValueError):
            if (listed := value_in(context)) is not context:
                return _paragraphs(listed)
        context = context.split("\n\n")
    if _are_texts(context):
        return [Passage("", paragraph) for paragraph in context]
    return [Passage(title, _joined(sentences)) for title, sentences in _titled(context, "sentences")]


def context_of(task: Task) -> list[Passage]:
    try:
        return _paragraphs(task.data.get("context") or [])
    except ValueError as error:
        raise UsageError(f"Task {task.id}: its context cannot be read, as {error}.") from None


def supporting_titles(task: Task) -> list[str]:
    """Those of HotpotQA's supporting facts, each once."""
    try:
        facts = _titled(value_in(task.data.get("supporting_facts")) or [], "title")
    except ValueError as error:
        raise UsageError(f"Task {task.id}: its supporting_facts cannot be read, as {error}.") from None
    return list(dict.fromkeys(title for title, _ in facts))


def _titled(given: object, column: str) -> list[Any]:
    """Pairs of a title and a value, which the Hub's copy of HotpotQA holds as two columns."""
    if isinstance(given, dict):
        titles, values = given.get("title"), given.get(column)
        if not (isinstance(titles, list) and isinstance(values, list) and len(titles) == len(values)):
            raise ValueError(
                f"it needs {' and '.join(dict.fromkeys(['title', column]))}, as lists of one length"
            )
        given = list(zip(titles, values, strict=True))
    if not isinstance(given, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in given
    ):
        raise ValueError("it must be a list of pairs, each with a title first")
    return given


def _joined(sentences: Any) -> str:
    if not _are_texts(sentences := [sentences] if isinstance(sentences, str) else sentences):
        raise ValueError("a paragraph must be a text or a list of sentences")
    return " ".join(" ".join(sentences).split())


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)

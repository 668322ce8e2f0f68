"""SQuAD's official layout: articles, their paragraphs, and the questions on each."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from etude.core.calls import MAX_NESTING, too_deep
from etude.data.files.records import Row, read_text
from etude.data.files.text_files import open_text
from etude.utils.errors import UsageError

UNANSWERABLE = "unanswerable"
_IF_IMPOSSIBLE = f'If the passage does not answer the question, reply "{UNANSWERABLE}".'
_PLAIN_KEYS = r'(?:"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[\w.]+)\s*,\s*)*'
_START = re.compile(rf'\s*\{{\s*{_PLAIN_KEYS}"data"\s*:\s*\[\s*\{{\s*{_PLAIN_KEYS}"paragraphs"\s*:')
_START_CHARACTERS = 4096


def read_release(path: Path) -> list[Row] | None:
    """None for any other JSON file. A release is one object, and larger than a record may be."""
    with open_text(path) as file:
        if not _START.match(file.read(_START_CHARACTERS)):
            return None
    try:
        release = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON ({error}).") from None
    if too_deep(release):
        raise UsageError(f"{path}: nested more than {MAX_NESTING} deep.")
    return [(str(path), release)]


def with_questions_apart(records: list[Row]) -> list[Row]:
    """A release or an article becomes a record for each question. Other records stay as they are."""
    if not records or not all(_is_article(record) or _is_release(record) for _, record in records):
        return records
    questions = [each for place, record in records for each in _questions(place, record)]
    if any(question.get("is_impossible") for _, question in questions):
        # All are told, or the instruction would give away which they are.
        for _, question in questions:
            question["instruction"] = _IF_IMPOSSIBLE
            if question.get("is_impossible"):
                question["answers"] = [UNANSWERABLE]
    return questions


def _is_release(record: object) -> bool:
    return _first(record, "data") is not None and _is_article(_first(record, "data"))


def _is_article(record: object) -> bool:
    paragraph = _first(record, "paragraphs")
    return isinstance(paragraph, Mapping) and "qas" in paragraph


def _first(record: object, key: str) -> object:
    listed = record.get(key) if isinstance(record, Mapping) else None
    return listed[0] if isinstance(listed, list) and listed else None


def _questions(place: str, record: Mapping[str, object]) -> Iterator[tuple[str, dict[str, object]]]:
    articles = _within(place, record, "data") if _is_release(record) else [record]
    for number, article in enumerate(articles, 1):
        where = f"{place}, article {number}"
        for paragraph in _within(where, article, "paragraphs"):
            about = {
                **{key: value for key, value in article.items() if key not in ("paragraphs", "id")},
                **{key: value for key, value in paragraph.items() if key not in ("qas", "id")},
            }
            yield from ((where, about | question) for question in _within(where, paragraph, "qas"))


def _within(place: str, holder: Mapping[str, object], key: str) -> list[dict[str, object]]:
    listed = holder.get(key)
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UsageError(f"{place}: in SQuAD's layout, {key} must be a list of objects.")
    return listed

"""The choices of a multiple-choice task, and the ways in which an answer names one."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from etude.data.files.cells import is_given, value_in
from etude.envs.rewards.text import exact

CHOICE_FIELDS = ("choices", "options")
_COLUMN = re.compile(r"(?:(?:option|choice)[ _]?)?([a-z])")
_LABEL = re.compile(r"[A-Za-z]|\d\d?")
_INDEX = re.compile(r"(-?\d{1,9})(?:\.0)?")

# Each choice's text by its label.
Choices = dict[str, str]


def choices_in(data: Mapping[str, object]) -> Choices:
    """From a list, an object by label, ARC's columns, or the columns A, B, C. Empty if it has none."""
    question = value_in(data.get("question"))
    holder = question if isinstance(question, Mapping) else data
    for name in CHOICE_FIELDS:
        if is_given(given := holder.get(name)):
            return _labelled(value_in(given))
    columns = {
        found[1].upper(): str(value)
        for name, value in data.items()
        if (found := _COLUMN.fullmatch(str(name).lower())) and is_given(value)
    }
    choices = {label: columns.get(label, "") for label in ascii_uppercase[: len(columns)]}
    if len(choices) < 2 or not all(choices.values()):
        return {}
    # Columns called a and b may as well be a sum's terms.
    named = not ("a" in data or "A" in data) or str(data.get("answer")).strip().upper() in choices
    return choices if named else {}


def listing(choices: Choices, question: str) -> str:
    """A line for each choice, unless the question has them all under their labels already."""
    if all(re.search(rf"\b{label}\W+{re.escape(text)}", question) for label, text in choices.items()):
        return ""
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def readings(answer: object, choices: Choices) -> dict[str, str]:
    """The choice that an answer names when read as a label, an index or a text, the likeliest first."""
    written, labels = str(answer).strip(), list(choices)
    index = int(found[1]) if (found := _INDEX.fullmatch(written)) else -1
    named = {
        "label": next((label for label in labels if label.lower() == written.strip("().").lower()), None),
        "index": labels[index] if 0 <= index < len(labels) else None,
        "text": next((label for label in labels if choices[label].lower() == written.lower()), None),
    }
    order = ("label", "text", "index") if isinstance(answer, str) else named
    return {way: label for way in order if (label := named[way])}


def names_of(answer: object, choices: Choices) -> list[str]:
    """The answer, its choice's label and its text, but for any of them that also names another choice."""
    if not (ways := readings(answer, choices)):
        return [str(answer)]
    way, label = next(iter(ways.items()))
    others = [name for pair in choices.items() if pair[1] != choices[label] for name in pair]
    own = [label, str(answer)] if way == "index" else [str(answer), label]
    names = [name for name in (*own, choices[label]) if name == label or not exact(name, others)]
    return list(dict.fromkeys([*names, f"{label}. {choices[label]}", f"{label}) {choices[label]}"]))


def _labelled(given: object) -> Choices:
    pairs: list[tuple[object, object]] = []
    if isinstance(given, Mapping) and all(isinstance(given.get(key), list) for key in ("label", "text")):
        pairs = list(zip(given["label"], given["text"], strict=False))
    elif isinstance(given, Mapping):
        pairs = [pair for pair in given.items() if is_given(pair[1])]
    elif isinstance(given, list) and all(isinstance(each, Mapping) for each in given):
        pairs = [(each.get("label"), each.get("text")) for each in given]
    elif isinstance(given, list):
        labels = ascii_uppercase if len(given) <= len(ascii_uppercase) else map(str, range(len(given)))
        pairs = list(zip(labels, given, strict=False))
        bare = [re.fullmatch(rf"\(?{label}[.):]\s*(.+)", str(text), re.I | re.S) for label, text in pairs]
        if all(bare):
            pairs = [(label, found[1]) for (label, _), found in zip(pairs, bare, strict=True) if found]
    plain = all(_LABEL.fullmatch(str(label)) and isinstance(text, str | int | float) for label, text in pairs)
    return {str(label): str(text).strip() for label, text in pairs} if plain else {}

"""Which of a task's fields the model is shown, and in what order. Raises ValueError.

A field that may hold the answer is never shown on a guess.
"""

from collections.abc import Mapping
from typing import Any

from etude.core.images import clean_images, with_images
from etude.data.files.cells import is_given, value_in
from etude.data.tasks.questions import QUESTION_FIELDS
from etude.envs.search.passages import passages_in
from etude.envs.tasks.conversation import is_conversation, read_conversation, read_pictures
from etude.envs.tasks.multiple_choice import CHOICE_FIELDS, choices_in, listing

Data = Mapping[str, Any]
_SYSTEM_FIELDS = ("system", "system_prompt")
_PASSAGE_FIELDS = ("contexts", "passage", "passages", "paragraph", "article")
# Beside a question, these are shown before it. A `task` is then a category, and is not.
_LEADING = ("instruction", "prompt")
_LEAST_REPEAT = 8


def request(data: Data, pictures: bool = True) -> list[dict[str, Any]]:
    """The system message, earlier turns, and the question with its input, choices and pictures."""
    images = [url for name in ("image", "images") if pictures for url in read_pictures(data.get(name))]
    values = [data[name] for name in _shown(data)]
    turns = [m for value in values if is_conversation(value) for m in read_conversation(value, images)]
    asked = [message["content"] for message in turns if message["role"] != "assistant"]
    texts = _without_repeats([_text(value) for value in values if not is_conversation(value)], asked)
    if texts or all(message["role"] == "system" for message in turns):
        # What was said last is the start of the same request, if it is the user's or stands alone.
        start = turns.pop() if turns and (turns[-1]["role"] == "user" or not texts) else {}
        (last,) = read_conversation([{"content": "\n\n".join(texts)}], images)
        text = _joined("\n\n", start.get("content", ""), last["content"])
        turns.append(with_images({"role": "user", "content": text}, [*_images(start), *_images(last)]))
    *earlier, last = turns
    if last["role"] != "user":
        raise ValueError(
            f"its last message has the role {last['role']}, and may give the answer away. "
            "End the prompt with the user's message, and give the right reply as `answer`"
        )
    text = _joined("\n", last["content"], _input(data, last["content"]))
    text = _joined("\n\n", text, _choices(data, text))
    last = with_images({**last, "content": text}, clean_images([*_images(last), *images]))
    return _with_preamble(data, [*earlier, last])


def context(data: Data, has_tools: bool, has_answer: bool) -> str:
    """The passages that the question is about. Only a plain `context` is taken from tools."""
    if has_tools:
        return given if isinstance(given := data.get("context"), str) and value_in(given) is given else ""
    names = ("context", *(_PASSAGE_FIELDS if has_answer else ()))
    return "\n\n".join(_passages(name, data[name]) for name in names if is_given(data.get(name)))


def refuse_unshown(data: Data, shown: str, has_answer: bool) -> None:
    """For a task whose fields no tool can read. Without an answer, a field may be the reward's to read."""
    for name in CHOICE_FIELDS:
        given = value_in(data.get(name))
        if is_given(given) and not isinstance(given, str) and not choices_in(data):
            raise ValueError(f"its {name} must be a list of texts, or an object of texts by their letters")
    first = _shown(data)[-1]
    # Beside a question, a `query` is the SQL that answers it.
    unclear = ("problem", "text", "query") if first in ("instruction", "task") else ("problem", "text")
    for name in unclear if has_answer else ():
        text = data.get(name)
        # Alpaca's `text` is the whole record again, with its answer.
        if isinstance(text, str) and text not in shown and _text(data[first]).strip() not in text:
            raise ValueError(f"its {name} may be meant for the model or not. Rename it `input` to show it")


def _shown(data: Data) -> list[str]:
    first = next(name for name in QUESTION_FIELDS if is_given(data.get(name)))
    return [*(name for name in _LEADING if name != first and is_given(data.get(name))), first]


def _text(value: object) -> str:
    """ARC and CommonsenseQA keep the question's `stem` beside its choices."""
    within = value_in(value)
    return str(within["stem"] if isinstance(within, Mapping) and "stem" in within else value)


def _without_repeats(texts: list[str], asked: list[str]) -> list[str]:
    """Data sets often keep a bare question beside the prompt that was made of it."""
    distinct = list({text.strip(): text for text in texts}.values())
    return [text for text in distinct if sum(_holds(each, text.strip()) for each in distinct + asked) < 2]


def _holds(whole: str, text: str) -> bool:
    """A short text may be part of another by chance."""
    return text in whole and (len(text) >= _LEAST_REPEAT or f": {whole.strip()}".endswith(f": {text}"))


def _input(data: Data, question: str) -> str:
    given = data.get("input")
    return str(given) if is_given(given) and "input" not in _shown(data) and str(given) != question else ""


def _choices(data: Data, question: str) -> str:
    if choices := choices_in(data):
        return listing(choices, question)
    written = (value_in(data.get(name)) for name in CHOICE_FIELDS)
    return next((text for text in written if isinstance(text, str) and text not in question), "")


def _with_preamble(data: Data, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Alpaca's `system` and `history`, read as `data` reads them."""
    own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
    given = [text for name in _SYSTEM_FIELDS if isinstance(text := data.get(name), str) and text]
    system = "\n\n".join(dict.fromkeys([*given, *own]))
    history = value_in(data.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": roles[n], "content": pair[n]} for pair in history for n in range(2)]
    past = read_conversation(history, []) if is_conversation(history) else []
    return [*([{"role": "system", "content": system}] if given or own else []), *past, *turns]


def _passages(name: str, given: object) -> str:
    value = value_in(given)
    if isinstance(value, Mapping) and "contexts" in value:  # PubMedQA's
        value = value["contexts"]
    if not isinstance(value, list | Mapping):
        return str(value)
    try:
        if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
            found = [passages_in(each) for each in value]
        else:
            found = [passages_in({"context": value})] if value else []
    except ValueError:
        found = [[]]
    if all(found):
        return "\n\n".join(_joined(": ", *passage) for passages in found for passage in passages)
    if isinstance(given, str):
        return given
    raise ValueError(f"its {name} must be a text, a list of texts, or passages with a title and a text")


def _images(message: Data) -> list[str]:
    return message.get("images", [])


def _joined(gap: str, *texts: str) -> str:
    return gap.join(filter(None, texts))

"""JSON values read one at a time, from a list or from a sequence such as JSONL."""

import gc
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from etude.core.calls import MAX_NESTING
from etude.data.files.text_files import open_text
from etude.utils.errors import UsageError

MAX_RECORD_CHARACTERS = 2**25
MAX_WHOLE_CHARACTERS = 2**28
_CHUNK = 2**16
# An item that is nested this deep is not worth following to its end.
_DEEPEST = 10 * MAX_NESTING
_VISIBLE = re.compile(r"[^ \t\n]")
_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_DECODER = json.JSONDecoder()

Values = Iterator[tuple[str, Any]]


class BadRecord(UsageError):
    """One record cannot be read, though those after it can."""


def stream_json(path: Path) -> Values:
    """Each value with its place. In a sequence, a line that does not parse comes as a `BadRecord`."""
    with open_text(path) as file:
        is_list = _is_one_list(path, file)
        file.seek(0)
        yield from _list(path, file) if is_list else _sequence(path, file)


def nested_too_deep(place: str) -> BadRecord:
    return BadRecord(f"{place}: nested more than {MAX_NESTING} deep.")


def _is_one_list(path: Path, file: TextIO) -> bool:
    """Unless the list that opens the file ends on its first line, and the next line opens another."""
    if _next_visible(file) != "[":
        return False
    # A .json file is often one list on one line, which must not be held whole.
    reach = 2**21 if path.name.lower().endswith((".json", ".json.gz")) else MAX_RECORD_CHARACTERS
    line = file.readline(reach)
    return not (line.endswith("\n") and line.rstrip().endswith("]") and _next_visible(file) == "[")


def _next_visible(file: TextIO) -> str:
    while (character := file.read(1)) and not _VISIBLE.match(character):
        pass
    return character


def _list(path: Path, file: TextIO) -> Values:
    """Nothing says where the item after a broken one begins, so an error ends the list.

    ijson takes no NaN and no integer of over 64 bits, which Python writes, and gives no line for an error.
    So where it stops, the list is read whole.
    """
    count = 0
    try:
        for count, item in enumerate(_items(path, file), 1):
            yield _checked(f"{path}, record {count}", item)
        return
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
    file.seek(0)
    if len(text := file.read(MAX_WHOLE_CHARACTERS + 1)) > MAX_WHOLE_CHARACTERS:
        raise UsageError(
            f"{path}, record {count + 1}: {cause:.80} A list of over {MAX_WHOLE_CHARACTERS:,} characters "
            "must be strict JSON. Or save it as JSONL."
        )
    try:
        items, end = _DECODER.raw_decode(text, text.index("["))
    except (ValueError, RecursionError) as error:
        where = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else f"record {count + 1}"
        raise UsageError(str(_invalid(f"{path}, {where}", error))) from None
    for number, item in enumerate(items[count:], count + 1):
        yield _checked(f"{path}, record {number}", item)
    yield from _sequence(path, io.StringIO(text[end:]), 1 + text.count("\n", 0, end))


def _items(path: Path, file: TextIO) -> Iterator[Any]:
    """`ijson.items` would name each level by its whole path, which fills the memory on deep nesting."""
    events, builder = ijson.sendable_list(), ijson.ObjectBuilder()
    parser = ijson.basic_parse_coro(events, use_float=True)
    number, depth, held = 1, 0, 0
    while text := file.read(max(_CHUNK, min(held, MAX_RECORD_CHARACTERS + 1 - held))):
        held += len(text)
        try:
            parser.send(text.encode())
        except UnicodeDecodeError:
            raise ijson.JSONError("half of a surrogate pair.") from None
        for event, value in events:
            before, depth = depth, depth + _DEPTHS.get(event, 0)
            if depth > _DEEPEST:
                raise UsageError(str(nested_too_deep(f"{path}, record {number}")))
            if before and depth:
                builder.event(event, value)
                if depth == 1:
                    yield builder.value
                    number, held = number + 1, 0
        events.clear()
        if held > MAX_RECORD_CHARACTERS:
            raise UsageError(str(_too_long(f"{path}, record {number}")))
    if depth:
        raise ijson.JSONError("the list does not end.")
    parser.close()


def _sequence(path: Path, file: TextIO, line: int = 1) -> Values:
    """Values may share a line or span several. After a broken one, reading goes on at the next line."""
    text, at, name = "", 0, str(path)
    while True:
        if not (visible := _VISIBLE.search(text, at)):
            line += text.count("\n", at)
            if not (text := _lines(file, _CHUNK)):
                return
            at = 0
            continue
        start = visible.start()
        line, at = line + text.count("\n", at, start), start
        place = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = error.pos if isinstance(error, json.JSONDecodeError) else at
            # No token spans lines, so only an error past the last line can be for want of text.
            cut_off = text.find("\n", stop) < 0
            if cut_off and len(text) - at > MAX_RECORD_CHARACTERS:
                yield place, _too_long(place)
            elif cut_off and (more := _lines(file, max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            else:
                last = line + text[at:stop].rstrip().count("\n")
                yield place, _invalid(f"{name}, line {last}", error)
            if (end := text.find("\n", at)) < 0:
                _skip_line(file)
                text, at, end = "\n", 0, 0
        else:
            yield (place, _too_long(place)) if end - at > MAX_RECORD_CHARACTERS else _checked(place, value)
        if text.find("\n", at, end) >= 0:  # Finding is several times quicker than counting.
            line += text.count("\n", at, end)
        at = end


def _lines(file: TextIO, size: int) -> str:
    """Whole lines, but for one that is too long to be a record."""
    return file.read(size) + file.readline(MAX_RECORD_CHARACTERS + 1)


def _skip_line(file: TextIO) -> None:
    while (rest := file.readline(_CHUNK)) and not rest.endswith("\n"):
        pass


def _checked(place: str, value: object) -> tuple[str, Any]:
    """Parsed JSON refers to nothing but its members, which the collector lists quicker than Python can."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := gc.get_referents(*level)):
            return place, value
    return place, nested_too_deep(place)


def _invalid(place: str, error: Exception) -> BadRecord:
    if isinstance(error, RecursionError):
        return nested_too_deep(place)
    return BadRecord(f"{place}: not valid JSON ({getattr(error, 'msg', error)!s:.60}).")


def _too_long(place: str) -> BadRecord:
    return BadRecord(f"{place}: not a JSON value of up to {MAX_RECORD_CHARACTERS:,} characters.")

"""Learns a model's syntax for tool calls by rendering a few with its chat template."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from etude.core.calls import ToolCall
from etude.engine.text.notation import Notation
from etude.engine.text.template import SAMPLE_TOOLS, Template, said
from etude.engine.text.tool_parser import ADDRESS, CallSyntax, Value
from etude.engine.text.turn_format import TEXT, shared_end, shared_start
from etude.engine.text.turn_parser import TurnSyntax

_NAME = "sample_tool"
_TWO: dict[str, Any] = {"key_a": "VALUE", "key_b": 4321}
_AWKWARD = 'a"b\\c\nd'
# What follows the turn's thought, given its text and the arguments of its calls.
Written = Callable[..., str]


def learn_calls(template: Template, turn: TurnSyntax, end: str) -> CallSyntax | None:
    """None if the template writes no calls, or in a way not described here. `end` is the token after them."""

    def written(*calls: Mapping[str, object], text: str = "") -> str:
        whole = template.answer([said(text, [(_NAME, each) for each in calls])], SAMPLE_TOOLS)
        return whole.removeprefix(turn.role).removeprefix(turn.empty.rstrip()).partition(end)[0]

    try:
        syntax = _with_text(_call(written), written, turn)
        examples = [_TWO, {"key_b": 4321, "key_c": _AWKWARD}, {}, {"key_b": {"key": ["a", True, None]}}]
        read = [syntax.read(written(each), SAMPLE_TOOLS) for each in examples]
    except Exception:  # Templates refuse what they do not support by raising whatever they like.
        return None
    return syntax if read == [("", (ToolCall(_NAME, each),)) for each in examples] else None


def _call(written: Written) -> CallSyntax:
    *heads, rest = written(_TWO).split(_NAME)
    tail = rest.rpartition("4321")[2]
    between, finish = None, ""
    if _writes_two(written):
        gap = written(_TWO, _TWO).split("4321")[1].rpartition(_NAME)[0].replace(_NAME, ADDRESS)
        closing = shared_start(tail, gap)
        between, finish = gap.removeprefix(closing), tail.removeprefix(closing)
    whole = CallSyntax(
        heads[-1], "", "", lead=ADDRESS.join([*heads[:-1], ""]), between=between, finish=finish
    )

    def after_name(arguments: Mapping[str, object]) -> str:
        return written(arguments).rpartition(_NAME)[2].removesuffix(finish)

    whole = replace(
        whole, sorts=bool(re.search("key_a.*key_b", after_name(dict(reversed(_TWO.items()))), re.S))
    )
    as_json = r'(.*)\{"key_a"(: ?)"VALUE"(, ?)"key_b": ?4321\}(.*)'
    if found := re.fullmatch(as_json, after_name(_TWO), re.DOTALL):
        return replace(
            whole, middle=found[1], closing=found[4], inner=Notation(comma=found[3], colon=found[2])
        )
    return _one_by_one(whole, after_name)


def _writes_two(written: Written) -> bool:
    try:
        return written(_TWO, _TWO).count("4321") == 2
    except Exception:
        return False


def _one_by_one(syntax: CallSyntax, written: Callable[[Mapping[str, Any]], str]) -> CallSyntax:
    middle, before_text, more_text, before, last = _groups(
        "(.*)key_a(.*)VALUE(.*)key_b(.*)4321(.*)", written(_TWO)
    )
    more, last_text = _groups(".*4321(.*)key_c.*VALUE(.*)", written({"key_b": 4321, "key_c": "VALUE"}))
    values = {True: Value(before_text, more_text, last_text), False: Value(before, more, last)}

    def value(given: object) -> str:
        return written({"key_b": given}).removeprefix(f"{middle}key_b{before}").removesuffix(last)

    key_quote, colon, quote, comma, *words = _groups(
        r"\{(.*)key.*?(: ?)\[(.*)VALUE.*?(, ?)(\w+), ?(\w+), ?(\w+)\]\}",
        value({"key": ["VALUE", True, False, None]}),
    )
    inner = Notation(quote, bool(key_quote), comma, colon, (words[0], words[1], words[2]))
    outer = replace(inner, words=(value(True), value(False), value(None)))
    if _AWKWARD not in written({"key_a": _AWKWARD}):
        outer = replace(outer, quote=values.pop(True).before.removeprefix(before))
    return replace(syntax, middle=middle, closing=written({}), values=values, outer=outer, inner=inner)


def _with_text(syntax: CallSyntax, written: Written, turn: TurnSyntax) -> CallSyntax:
    """Tells what opens a call from what stands before it only in a turn that has no text."""
    first = syntax.lead + syntax.opening
    header, found, rest = written(_TWO, text=TEXT).partition(TEXT)
    is_thought = turn.thinks and header.strip() == turn.marks[0]
    if not found or is_thought or _NAME in header:
        alone = first.removeprefix(turn.header) if ADDRESS not in first else syntax.opening
        opening = alone.lstrip() if not turn.has_channels else alone
        joint = None if turn.thinks and turn.has_channels else ""
        lead, follows = first.removesuffix(opening), _NAME in header and bool(found)
        return replace(
            syntax, opening=opening, lead=lead, header=turn.header, joint=joint, text_follows=follows
        )
    before = rest.rpartition(_NAME)[0].replace(_NAME, ADDRESS)
    opening = shared_end(syntax.opening, before).rpartition(turn.marks[1])[2].lstrip()
    if not opening:
        raise ValueError("nothing tells a call from text")
    lead, joint = first.removesuffix(opening), before.removesuffix(opening)
    return replace(syntax, opening=opening, lead=lead, header=header, joint=joint)


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match.groups()
    raise ValueError(f"unexpected text: {text}")

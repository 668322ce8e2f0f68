"""Rules of a grammar in llguidance's dialect of Lark, and those for a value that fits a JSON schema."""

import json
import re
from collections.abc import Iterable, Mapping

from etude.core.constraint import Schema
from etude.engine.text.notation import JSON, Notation
from etude.engine.text.schemas import alternatives, type_of
from etude.utils.extras import need

_DEFINITIONS = ("$defs", "definitions")


def json_rule(schema: Schema, notation: Notation) -> str:
    """One way to write each value, so that no decision is spent on white space."""
    layout = {"item_separator": notation.comma, "key_separator": notation.colon}
    return "%json " + json.dumps(
        {**schema, "x-guidance": {"whitespace_flexible": False, **layout, "lenient": True}}
    )


def regex_rule(pattern: str) -> str:
    return f"/{need('llguidance', 'tools').regex_to_lark(pattern, 'dw')}/"


class Rules:
    """`special` gives the ids of the tokens that text cannot spell."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.lines, self.special = ["TEXT: /(?s:.*)/"], special
        longest_first = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self._splitter = re.compile(f"({longest_first})")
        self._values: dict[tuple[str, Notation, int], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        pieces = [piece for piece in self._splitter.split(text) if piece]
        words = [f"<[{self.special[p]}]>" if p in self.special else json.dumps(p) for p in pieces]
        return " ".join(words) or '""'

    def plain_start(self, text: str) -> str:
        """Up to its first special token."""
        return self._splitter.split(text)[0]

    def text_until(self, mark: str, text: str = "TEXT") -> str:
        """`text`, which ends at the first `mark`, and the mark."""
        plain = self.plain_start(mark)
        rule = self.rule(f"{text} {json.dumps(plain)}", "[lazy]") if plain else text
        return f"{rule} {self.literal(mark[len(plain) :])}"

    def some_of(self, parts: Iterable[tuple[str, bool]], between: str) -> tuple[str, bool]:
        """One or more of the parts in order, each with whether it may be left out, and whether all may."""
        rest, free = "", True
        for part, optional in reversed(list(parts)):
            given = f"{part} ({between} {rest}){'?' * free}" if rest else part
            rest, free = self.rule(f"{given} | {rest}" if optional and rest else given), free and optional
        return rest, free

    def value(self, schema: object, root: Schema, outer: Notation, inner: Notation, sorts: bool) -> str:
        """A value in the `outer` notation, with `inner` for what it contains. `root` has the definitions."""
        key = (json.dumps(schema), outer, id(root))
        if key not in self._values:
            # It is named before it is written, since it may contain itself.
            place, self._values[key] = len(self.lines), self.rule("")
            options = [self._alternative(o, root, outer, inner, sorts) for o in alternatives(schema, root)]
            self.lines[place] += " | ".join(options)
        return self._values[key]

    def _alternative(
        self, schema: Schema, root: Schema, outer: Notation, inner: Notation, sorts: bool
    ) -> str:
        kind = type_of(schema)
        if "const" in schema:
            return self.literal(
                (inner if isinstance(schema["const"], list | dict) else outer).write(schema["const"])
            )
        if kind in ("boolean", "null"):
            return " | ".join(map(self.literal, outer.words[:2] if kind == "boolean" else outer.words[2:]))
        if kind == "string" and outer.quote != '"':
            return self._string(schema, outer.quote)
        if inner.is_json or kind not in ("object", "array"):
            return self.rule(json_rule({**schema, **{k: root[k] for k in _DEFINITIONS if k in root}}, inner))
        comma = self.literal(inner.comma)

        def within(each: object) -> str:
            return self.value(each, root, inner, inner, sorts)

        if kind == "array":
            if fixed := schema.get("prefixItems"):
                return f'"[" {f" {comma} ".join(map(within, fixed))} "]"'
            return f'"[" {_repeated(within(schema.get("items", True)), comma, schema)} "]"'
        if not (properties := schema.get("properties")):
            key = self._string({}, inner.quote) if inner.quotes_keys else "/[A-Za-z0-9_]+/"
            pair = f"{key} {self.literal(inner.colon)} {within(schema.get('additionalProperties') or True)}"
            return f'"{{" {_repeated(self.rule(pair), comma, {})} "}}"'
        required = schema.get("required", ())
        pairs = [
            (f"{self.literal(inner.key(key))} {within(properties[key])}", key not in required)
            for key in in_order(properties, sorts)
        ]
        some, free = self.some_of(pairs, comma)
        return f'"{{" {some}{"?" * free} "}}"'

    def _string(self, schema: Schema, quote: str) -> str:
        if quote == '"':
            return self.rule(json_rule({"type": "string"}, JSON))
        if quote != "'":
            return f"{self.literal(quote)} {self.text_until(quote, bare_text(schema))}"
        character = r"""([^'\\\x00-\x1f]|\\[\\'nrt])"""
        if (pattern := _whole_pattern(schema)) is None:
            return f"/'{character}{_lengths(schema)}'/"
        self.lines.append(f"{(name := f'PATTERN{len(self.lines)}')}: {regex_rule(pattern)} & /[^'\\\\]*/")
        return f""""'" {name} "'\""""


def in_order(keys: Iterable[str], sorts: bool) -> list[str]:
    """As Jinja's `dictsort` puts them, if the template sorts."""
    return sorted(keys, key=str.lower) if sorts else list(keys)


def bare_text(schema: Schema) -> str:
    """A string that is written as it is."""
    if (pattern := _whole_pattern(schema)) is not None:
        return regex_rule(pattern)
    return f"/(?s:.{_lengths(schema)})/" if schema.keys() & {"minLength", "maxLength"} else "TEXT"


def _whole_pattern(schema: Schema) -> str | None:
    """A schema's pattern may match anywhere, unless it has anchors."""
    if not isinstance(pattern := schema.get("pattern"), str):
        return None
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    inside = pattern[starts : len(pattern) - ends]
    return f"{'' if starts else '(?s:.*)'}(?:{inside}){'' if ends else '(?s:.*)'}"


def _lengths(schema: Schema) -> str:
    return f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"


def _repeated(item: str, comma: str, schema: Schema) -> str:
    least, most = schema.get("minItems", 0), schema.get("maxItems")
    if most == 0:
        return ""
    more = f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
    return f"({item} {more}){'?' if least == 0 else ''}"

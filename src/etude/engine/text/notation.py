"""How templates write an argument's value: as JSON, as Python does, or with marks for quotes."""

import ast
import re
import warnings
from dataclasses import dataclass

from etude.core.calls import dump, read_json_at

_WORDS = {"True": "true", "False": "false", "None": "null"}
_NESTING = {"[": 1, "{": 1, "]": -1, "}": -1}


@dataclass(frozen=True)
class Notation:
    """Strings stand between two `quote`s, and keys too if `quotes_keys`. `words` are true, false and null.

    Within `"` and `'` a backslash escapes. Within any other quote, text stands as it is.
    """

    quote: str = '"'
    quotes_keys: bool = True
    comma: str = ", "
    colon: str = ": "
    words: tuple[str, str, str] = ("true", "false", "null")

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and self.quotes_keys and self.words == Notation.words

    def write(self, value: object) -> str:
        if isinstance(value, str):
            return {'"': dump(value), "'": repr(value)}.get(self.quote, self.quote + value + self.quote)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        if isinstance(value, dict):
            return f"{{{self.comma.join(self.key(key) + self.write(each) for key, each in value.items())}}}"
        return dict(zip(Notation.words, self.words, strict=True)).get(dump(value), dump(value))

    def key(self, key: str) -> str:
        return (self.write(key) if self.quotes_keys else key) + self.colon

    def read_at(self, text: str, start: int) -> tuple[object, int]:
        """The value at `start` in this notation, JSON or Python's, and where it ends. Raises ValueError."""
        tokens, pieces, depth, at = self._tokens(), [], 0, start
        while token := tokens.match(text, at):
            pieces.append(_as_json(token))
            at, depth = token.end(), depth + _NESTING.get(token[0], 0)
            if depth <= 0:
                value, end = read_json_at(written := "".join(pieces), 0)
                if end == len(written):
                    return value, at
                break
        raise ValueError("no value is written there")

    def _tokens(self) -> re.Pattern[str]:
        mark = re.escape(self.quote) if self.quote not in "\"'" else "(?!)"
        key = "(?!)" if self.quotes_keys else r"""(?<=[{,])[^\s"'<\[\]{}:,][^<\[\]{}:,]*(?=:)"""
        return re.compile(
            rf"""{mark}(?P<text>.*?){mark}|(?P<key>{key})|(?P<python>'(?:[^'\\]|\\.)*+')|"(?:[^"\\]|\\.)*+"|"""
            r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|[tT]rue|[fF]alse|null|None|[\[\]{},:]|\s+",
            re.DOTALL,
        )


JSON = Notation()


def _as_json(token: re.Match[str]) -> str:
    if token.lastgroup in ("text", "key"):
        return dump(token[token.lastgroup])
    if token.lastgroup != "python":
        return _WORDS.get(token[0], token[0])
    try:
        with warnings.catch_warnings(action="ignore"):
            return dump(ast.literal_eval(token[0].replace("\n", "\\n")))
    except SyntaxError as error:
        raise ValueError(str(error)) from None

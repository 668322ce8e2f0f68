"""Keeps credentials out of what is shown, stored with episodes or shared.

A credential is told by its place (a command's argument, a part of a URL, the value of a name such as
`api_key`), by a provider's prefix, or by being the value of a variable or a setting of such a name.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etude.utils.keys import own_keys

MASK = "***"
# The settings that hold a command, or a list of them.
_COMMANDS = ("command", "mcp")
_SECRET_WORD = r"(?:key|token|secret|password|passwd|passphrase|credentials?|auth|authorization|cookie|appid)"
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORD}|_pass|_pat|_dsn)$", re.IGNORECASE)
_VALUE = r"""[^\s'"&,;<>()\[\]{}\\]"""
_URL = re.compile(r"""(?P<scheme>\b[a-z][a-z0-9+]{1,20}://)(?P<rest>[^\s'"<>]+)""", re.IGNORECASE)
# HTTP clients also quote a path and its query without the host, and any parameter may be the key.
_QUERY_VALUE = re.compile(r"""(?<=[?&])([\w.%\[\]-]{1,64}=)[^\s'"&<>()]+""")
_LABELLED = re.compile(
    rf"""
      (?P<label>
          \b(?:bearer|authorization['"]?[:=]\ ?['"]?[a-z]{{1,16}})\ (?={_VALUE}{{8}})
        | (?:password|passwd|passphrase|secret|api[_ -]?key)['"]?(?:=['"]?|:\ ?['"])
        | {_SECRET_WORD}['"]?=['"]?(?={_VALUE}{{8}})
        | {_SECRET_WORD}(?:\ provided)?['"]?:?\ ['"]?(?={_VALUE}{{12}})(?=[a-z_-]{{0,64}}\d)
        | (?<![\w-])--[\w-]{{0,40}}{_SECRET_WORD}(?:\ |',\ ')(?={_VALUE}{{8}})
      ){_VALUE}+
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PREFIXED = re.compile(
    r"(?<![\w-])(?:sk-|[sr]k_live_|hf_|gh[opsu]_|github_pat_|glpat-|gsk_|xox[abp]-|AKIA|AIza|eyJ)"
    r"(?=[\w.-]{0,200}[A-Z\d])[\w.-]{16,}"
)
_SCRIPT = re.compile(r"[^=@:\s]+\.(?:py|js|mjs|ts|sh|rb|jar)")
_OPTION = re.compile(r"--[\w-]{1,40}(?:=|$)|-[a-zA-Z]")
_noted: set[str] = set()


def masked(text: str) -> str:
    """For errors and settings. It would rather hide too much, such as every value in a URL's query."""
    text = _without([*_variables(), *_noted], text)
    text = _URL.sub(_masked_url, text)
    text = _QUERY_VALUE.sub(rf"\1{MASK}", text)
    return _PREFIXED.sub(MASK, _LABELLED.sub(rf"\g<label>{MASK}", text))


def masked_result(text: str) -> str:
    """For what a tool returns. Unless it reports an error, only the values of secret variables go."""
    return masked(text) if text[:5].lower() == "error" else _without(_variables(), text)


def masked_settings(value: object, name: str = "") -> Any:
    """A copy of a recipe, a section or the setting `name`, as it may be shared."""
    if isinstance(value, Mapping):
        return {key: masked_settings(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked_settings(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _SECRET_NAME.search(name):
        return MASK
    return " ".join(shown for _, shown in _words(value)) if _is_command(name, value) else masked(value)


def note_settings(settings: Mapping[str, object]) -> None:
    """From now on `masked` knows their credentials, which a program may repeat in any words as it fails."""
    _noted.update(filter(_is_unguessable, _hidden(settings, "")))


def _hidden(value: object, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _hidden(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _hidden(item, name)
    elif isinstance(value, str) and _SECRET_NAME.search(name):
        yield value
    elif isinstance(value, str) and _is_command(name, value):
        for word, shown in _words(value):
            yield from re.split(r"[=\s]", word.removeprefix(shown.removesuffix(MASK)))


def _is_command(name: str, value: str) -> bool:
    return name.rpartition(".")[2] in _COMMANDS and not _URL.fullmatch(value)


def _words(command: str) -> list[tuple[str, str]]:
    """Each with what is shown of it."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    return [(word, _masked_word(place, word)) for place, word in enumerate(words)]


def _masked_word(place: int, word: str) -> str:
    """Any argument may be a key, so only the program, its script and the names of options are shown."""
    if option := _OPTION.match(word):
        return word if option[0] == word else option[0] + MASK
    return word if _SCRIPT.fullmatch(word) or (place == 0 and "=" not in word) else MASK


def _masked_url(match: re.Match[str]) -> str:
    """Webhooks and hosted MCP servers have their key in the path."""
    address, mark, query = match["rest"].partition("?")
    host, *path = address.split("/")
    if "@" in host:
        host = f"{MASK}@{host.rpartition('@')[2]}"
    path = [MASK if len(part) >= 20 and _is_random(part) else part for part in path]
    return f"{match['scheme']}{'/'.join([host, *path])}{mark}{query}"


def _is_random(text: str) -> bool:
    return bool(re.search(r"\d[a-z]+\d|[a-z]\d+[a-z]", text, re.IGNORECASE))


def _is_unguessable(value: str) -> bool:
    """To hide a password such as `postgres` would be to hide that word everywhere."""
    if os.path.exists(value):
        return False
    return len(value) >= 16 or (len(value) >= 8 and bool(re.search(r"\d[^\d.]|[^\d.]\d", value)))


def _variables() -> list[str]:
    named = (os.environ.get(name, "") for name in list(os.environ) if _SECRET_NAME.search(name))
    return list(filter(_is_unguessable, [*named, *own_keys()]))


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text

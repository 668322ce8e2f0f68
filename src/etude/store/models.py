"""Which weights a run began from, and which other models it consults: by commit, and by their files."""

import os
from collections.abc import Mapping
from pathlib import Path

from etude.backends.endpoint import is_endpoint
from etude.config.recipe import Recipe
from etude.config.references import references_in
from etude.config.run_as_model import adapter_of
from etude.core.fields import Holds
from etude.core.policy import EXPERT
from etude.engine.model.hub import cached_snapshot, current_snapshot
from etude.store.digests import digest

# Has a `fingerprint` if the weights were on disk, and a `revision` if they are from the Hub.
Identity = dict[str, str]
BASE, ADAPTER = "model.name", "model.adapter"
_WEIGHTS = ("*.safetensors", "*.bin")
_BESIDE = ("*config.json", "tokenizer*", "vocab*", "merges.txt", "chat_template*", "*.py")
_OF_ADAPTER = ("adapter_*.*", "*/adapter_*.*")


def models_in(recipe: Recipe) -> dict[str, str]:
    """The names of the models that it loads, by their settings."""
    opened = {*recipe.helpers(), *(role.model for role in recipe.roles())}
    return {
        each.key: name
        for each in references_in(recipe.to_raw())
        if Holds.MODEL in each.kinds and (name := each.value) not in ("", EXPERT) and not is_endpoint(name)
        if name in opened or not each.kinds & {Holds.TEACHER, Holds.HELPER}
    }


def identities(recipe: Recipe) -> dict[str, Identity]:
    """Once they have loaded. Only a launcher that has loaded none has to ask the Hub."""
    found = {}
    for key, name in models_in(recipe).items():
        revision = recipe.model.revision if key == BASE else None
        snapshot = cached_snapshot(name, revision) or current_snapshot(name, revision)
        found[key] = {**({"revision": snapshot.name} if snapshot else {}), **_fingerprint(snapshot or name)}
    return {key: identity for key, identity in found.items() if identity}


def is_same(recorded: Mapping[str, str], name: str, revision: str | None = None) -> bool:
    """Whether loading `name` now would give the recorded model."""
    if revision and revision == recorded.get("revision") and not os.path.exists(name):
        return True
    snapshot = current_snapshot(name, revision)
    if snapshot and snapshot.name == recorded.get("revision"):
        return True
    return _fingerprint(snapshot or name).get("fingerprint", "") == recorded.get("fingerprint")


def is_gone(name: str) -> bool:
    return (os.path.isabs(name) or name.startswith(".")) and not os.path.exists(name)


def _fingerprint(folder: Path | str) -> Identity:
    """Of the files that Transformers reads. It prefers safetensors."""
    folder = Path(adapter_of(str(folder)))
    weights = next(filter(None, (list(folder.glob(pattern)) for pattern in _WEIGHTS)), list[Path]())
    beside = _OF_ADAPTER if all(file.name.startswith("adapter_") for file in weights) else _BESIDE
    files = {*weights, *(file for pattern in beside for file in folder.glob(pattern))}
    digests = {file.relative_to(folder).as_posix(): digest(file) for file in files if file.is_file()}
    return {"fingerprint": digest(digests)} if weights else {}

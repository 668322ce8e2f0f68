"""A run, or one of its checkpoints, as the adapter that a new run starts from."""

import hashlib
import shutil
from pathlib import Path

from etude.agents.settings import role_of
from etude.core.policy import ACTOR
from etude.utils import files
from etude.utils.errors import UsageError

# In the adapter that is made of a checkpoint, it has the path of that run.
RUN_NOTE = "run.txt"


def run_of(place: Path) -> Path | None:
    """The run that `place` is, or whose checkpoint it is."""
    is_checkpoint = place.parent.name == "checkpoints"
    run = place.parent.parent if is_checkpoint else place
    return run if (run / "run.json").is_file() else None


def adapter_of(name: str) -> str:
    """A folder in PEFT's format. Any name but a run's or a checkpoint's is returned as it is."""
    if not (run := run_of(place := Path(name).absolute())):
        return name
    if not (run / "adapter" / "adapter_config.json").is_file():
        raise UsageError(f"{run} has no adapter. If it trained all weights, name an export of it.")
    if place == run:
        return str(run / "adapter")
    if not place.is_dir():
        raise UsageError(f"{run} has no checkpoint {place.name}.")
    # A checkpoint holds the actor's adapter, and each speaker's, under PEFT's own names.
    parts = {}
    for config in (run / "adapter").rglob("adapter_config.json"):
        speaker = config.parent.relative_to(run / "adapter")
        role = role_of(speaker.name, "own") if speaker.name else ACTOR
        parts[speaker / config.name] = config
        parts[speaker / "adapter_model.safetensors"] = place / f"{role}.safetensors"
    digest = hashlib.sha256(b"".join(_digest(source) for _, source in sorted(parts.items())))
    folder = files.cache_folder() / "adapters" / digest.hexdigest()[:32]
    if not folder.exists():
        with files.atomically(folder) as partial:
            for relative, source in parts.items():
                (partial / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, partial / relative)
    files.write_text(folder / RUN_NOTE, str(run))
    return str(folder)


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()

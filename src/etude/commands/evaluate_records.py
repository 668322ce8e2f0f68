"""`etude eval RUN data=FILE`: a run's or a model's loss and preference accuracy on a file of records."""

from contextlib import ExitStack
from pathlib import Path

from etude.config import raw
from etude.config.raw import RawSettings
from etude.config.sections import parse_model
from etude.core.policy import ACTOR, REFERENCE
from etude.core.update import Role
from etude.data.chats.loading import load_records
from etude.data.chats.records import DataSettings
from etude.engine.settings import HardwareSettings
from etude.report.progress import Progress
from etude.report.record_scores import RecordScores, score_records
from etude.setup.startup import engine_to_evaluate, is_local
from etude.store.run_folder import run_at
from etude.training.oom import explaining_memory
from etude.utils.errors import UsageError


@explaining_memory()
def run_record_evaluation(
    target: str | Path, checkpoint: str | int | None, overrides: RawSettings
) -> RecordScores:
    """The records are scored as they are written, with their own system prompts and tools."""
    if other := sorted(overrides.keys() - {"data", "model", "hardware"}):
        raise UsageError(
            f"With data, etude eval scores records and plays nothing, so {other[0]} has no effect."
        )
    folder = run_at(target, checkpoint)
    base = folder.settings() if folder else raw.merge(raw.of_export(Path(target)), {"model": str(target)})
    settings = raw.merge(base, raw.anchored(overrides, Path.cwd()))
    model, data = parse_model(settings["model"]), DataSettings.parse(settings["data"], "data")
    hardware = HardwareSettings.parse(settings.get("hardware", {}), "hardware")
    if not is_local(model):
        raise UsageError(f"{model.name} has no weights here to score records with.")
    with Progress() as progress, ExitStack() as stack:
        records = load_records(str(data.name), data, progress.warn, progress.say)
        saved = stack.enter_context(folder.reading(checkpoint)) if folder else None
        if folder:
            folder.check_model(model)
        is_saved = bool(saved and (saved / f"{REFERENCE}.safetensors").exists())
        roles = [Role(ACTOR), *([Role(REFERENCE, trained=is_saved)] if saved else [])]
        engine = engine_to_evaluate(model, hardware, saved, progress, roles)
        for record in records:
            if any(len(engine.prompt(turn)) >= engine.context_limit for turn in record.turns):
                raise UsageError(
                    f"{record.place} does not fit the model's context of {engine.context_limit:,}."
                )
        return score_records(records, engine.tokens, engine.logprobs, has_reference=bool(saved))

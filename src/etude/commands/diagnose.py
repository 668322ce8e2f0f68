"""`etude diagnose`: which tasks fail and why, from episodes that were kept. No model is loaded."""

from pathlib import Path

from etude.core.episode import Episode
from etude.data.chats.as_episodes import episodes_in
from etude.data.episodes.outlines import read_outlines
from etude.report.diagnosis.summary import Diagnosis, diagnose
from etude.report.progress import Progress
from etude.store.run_folder import RunFolder, by_step, step_of
from etude.utils.errors import UsageError


def run_diagnosis(source: Path, by: str | None, against: Path | None) -> Diagnosis:
    episodes, evaluations = _read(source)
    found = diagnose(episodes, by, evaluations, _read(against)[0] if against else None)
    if found.differences and not found.differences.paired_tasks:
        raise UsageError(f"{source} and {against} played no task in common. Evaluate both on one set.")
    return found


def _read(source: Path) -> tuple[list[Episode], dict[int, Path]]:
    """The episodes of a file, or of a run's or a checkpoint's evaluation, with the run's up to that one."""
    if not source.is_dir():
        episodes, is_scored = episodes_in(source, Progress().warn)
        if not is_scored:
            raise UsageError(f"The chats of {source} have no reward or label, so none is known to fail.")
        return episodes, {}
    is_checkpoint = source in by_step(source.parent).values() and source.parent.name == "checkpoints"
    run = RunFolder(source.parent.parent if is_checkpoint else source).path
    evaluations = by_step(run / "evaluations")
    step = step_of(source) if is_checkpoint else max(evaluations, default=None)
    if step is None or step not in evaluations:
        option = f" --checkpoint {step}" if is_checkpoint else " env=NAME"
        raise UsageError(f"{source} was not evaluated in training. This does so: etude eval {run}{option}")
    return read_outlines(evaluations[step]), {n: file for n, file in evaluations.items() if n <= step}

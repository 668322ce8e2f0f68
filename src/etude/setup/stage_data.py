"""The records of `data` that each stage of a run learns from, checked before any is trained on."""

import hashlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from etude.config.recipe import Recipe, Stage
from etude.core.fields import Holds, values_holding
from etude.data.chats.examples import Records
from etude.data.chats.fingerprints import fingerprint_before_3
from etude.data.chats.leaks import Leaks
from etude.data.chats.loading import load_records
from etude.data.chats.records import Record
from etude.data.chats.summary import Summary
from etude.data.chats.trajectories import QUIET_SECONDS, Skips
from etude.data.tasks.sources import ListedTasks, Tasks
from etude.methods.parts.demonstrations import good_records
from etude.setup.data_fit import Fitter
from etude.utils.errors import UsageError
from etude.utils.seeds import derive

if TYPE_CHECKING:
    from etude.engine.engine import Engine

DEFAULT_PASSES = 3


class StageData:
    """`by_stage` is empty for a stage that reads no data, and `general` for one without that field. Each
    stage's `validation` has the records of its kind that are held out.

    `summary` is of the records that some stage reads, and None if there are none.
    """

    def __init__(
        self,
        recipe: Recipe,
        warn: Callable[[str], None],
        tasks: Tasks | None = None,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """No record is kept that holds a held-out question of `tasks`, which are the recipe's by default.

        `say` is told of the progress through a large source.
        """
        self._settings, self._warn, self._say = recipe.data, warn, say
        source = recipe.data.name
        files = [
            next(iter(values_holding(stage.method, Holds.DATA).values()), None) for stage in recipe.all_stages
        ]
        self._read = [
            self._load(source),
            *(self._load(file).kept_by(lambda records: good_records(records, None)) for file in files),
        ]
        digests = "".join(each.digest for each in self._read)
        self.fingerprint = hashlib.sha256(digests.encode()).hexdigest()[:16] if digests else None
        records, *self.general = self._read
        if digests and isinstance(tasks := tasks or recipe.tasks(), ListedTasks):
            leaks = Leaks(tasks)
            records, *self.general = (
                self._without(leaks, loaded, name)
                for name, loaded in zip([source, *files], self._read, strict=True)
            )
        records, held_out = _split(records, recipe.data.validation)
        self.by_stage: list[Records] = []
        self.validation: list[Records] = []
        for stage in recipe.all_stages:
            reads = source and stage.method.source != "env"
            self.by_stage.append(usable := records.kept_by(stage.method.usable) if reads else Records())
            self.validation.append(held_out.kept_by(stage.method.usable) if reads else Records())
            if reads and not usable:
                raise UsageError(
                    f"{stage.method.name} can use no record of {source}. See: etude data inspect"
                )
            if reads and len(usable) < len(records):
                warn(f"{stage.method.name} uses {len(usable):,} of the {len(records):,} records of {source}.")
        used = {id(each): each for stage in self.by_stage for each in stage.examples}
        self.summary = Summary.of(used.values()) if used else None

    def _load(self, source: str | None) -> Records:
        return load_records(source, self._settings, self._warn, self._say) if source else Records()

    def _without(self, leaks: Leaks, records: Records, source: str | None) -> Records:
        kept = Records(example for example in records.examples if not leaks.keys_in(example))
        if records and not kept:
            raise UsageError(
                f"Every record of {source} holds a held-out question, so none can be trained on."
            )
        if count := len(records) - len(kept):
            self._warn(f"Left out of {source}: {count:,} records that hold a held-out question.")
        return kept

    def matches(self, recorded: str | None) -> bool:
        """Whether these are the records of the run that recorded this fingerprint."""
        if recorded == self.fingerprint:
            return True
        return recorded == fingerprint_before_3(
            read.build(each) for read in self._read for each in read.examples
        )

    def rewrite(self, change: Callable[[Record], Record]) -> None:
        """From now on, every record of `by_stage` and `validation` passes through `change`."""
        for records in (*self.by_stage, *self.validation):
            records.rewrite(change)

    def with_longest_replies(self, count: int = 32) -> list[Record]:
        return [record for records in self.by_stage for record in records.with_longest_replies(count)]

    def with_default_steps(self, recipe: Recipe) -> Recipe:
        """The usual number of steps would go through a small file many times, or a large one not once."""
        *earlier, last = map(_steps_through, recipe.all_stages, self.by_stage)
        stages = tuple(
            stage
            if "steps" in stage.model_fields_set
            else stage.model_copy(update={"steps": max(stage.steps, steps)})
            for stage, steps in zip(recipe.stages, earlier, strict=True)
        )
        update: dict[str, object] = {"stages": stages} if stages else {}
        update |= {"steps": last} if last and "steps" not in recipe.model_fields_set else {}
        return recipe.model_copy(update=update)

    def fit(self, engine: "Engine") -> None:
        """Nothing is cut short. A record that does not fit is an error, or is left out on request."""
        skips, next_word = Skips(self._warn), time.monotonic() + QUIET_SECONDS
        fits: dict[int, bool] = {}
        for records in filter(None, (*self.by_stage, *self.general, *self.validation)):
            fitter = Fitter(records, engine)
            for count, example in enumerate(records.examples):
                if self._say and time.monotonic() > next_word:
                    self._say(f"Checked that {count:,} of {len(records):,} records fit the model's context")
                    next_word = time.monotonic() + QUIET_SECONDS
                if id(example) not in fits:
                    fits[id(example)] = not (found := fitter.problem(example))
                    if found:
                        self._skip(example.place, *found, skips)
            records.examples = [example for example in records.examples if fits[id(example)]]
            if not records:
                raise UsageError(f"No record of {self._settings.name} fits this model.")
        skips.close()

    def _skip(self, place: str, problem: str, setting: str, skips: Skips) -> None:
        if not getattr(self._settings, setting):
            raise UsageError(f"{place}: {problem}. To leave such records out, set data.{setting}=true.")
        skips(f"{place}: {problem}.")


def _split(records: Records, share: float) -> tuple[Records, Records]:
    """For training and for validation. Records that begin with the same request stay together."""
    if not share or not records:
        return records, Records()
    first_turns = (records.build(example).turns[0] for example in records.examples)
    keys = [derive(repr([m for m in turn.messages if m["role"] == "user"][:1])) for turn in first_turns]
    if len(distinct := sorted(set(keys))) < 2:
        raise UsageError("data.validation needs records with at least two different requests.")
    held_out = set(distinct[: max(round(share * len(distinct)), 1)])
    sides = [
        [e for e, key in zip(records.examples, keys, strict=True) if (key in held_out) == held]
        for held in (False, True)
    ]
    return Records(sides[0], records.digest), Records(sides[1])


def _steps_through(stage: Stage, records: Records) -> int:
    per_step = stage.method.records_per_step if records else None
    return math.ceil(DEFAULT_PASSES * len(records) / per_step) if per_step else 0

"""Named compositions of a collector, a credit rule and a loss. Private: import from `etude`."""

from etude.methods.base import Method
from etude.methods.clipped import Dapo, DrGrpo, Gigpo, Grpo, Gspo, Loop, StarpoS
from etude.methods.reinforce import Reinforce, Rloo

METHODS: dict[str, type[Method]] = {
    "reinforce": Reinforce,
    "rloo": Rloo,
    "loop": Loop,
    "grpo": Grpo,
    "dr_grpo": DrGrpo,
    "dapo": Dapo,
    "gspo": Gspo,
    "gigpo": Gigpo,
    "starpo_s": StarpoS,
}

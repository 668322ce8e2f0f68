"""A credit rule for a control."""

from etude.core.episode import Group
from etude.credit.baselines import Advantages, group_relative


def last_turn_only(group: Group) -> Advantages:
    """Each episode's reward less the group's mean goes to its last turn, and nothing to the others."""
    return [[*[0.0] * (len(own) - 1), own[-1]] for own in group_relative(group, scale=False)]

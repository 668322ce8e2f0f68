"""The one operation behind every kind of prefix sharing."""

from collections.abc import Sequence


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many leading items two sequences of one type share. Bisects, so that C does the comparing.

    A type that knows a faster way has a method of this name.
    """
    if hasattr(a, "common_prefix"):
        return a.common_prefix(b)
    if hasattr(b, "common_prefix"):
        return b.common_prefix(a)
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle
    return low

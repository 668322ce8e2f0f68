"""Token ids and log-probabilities in a few bytes each, so that a turn holds only what it adds to its parent.

A sequence is a tuple of blocks, which never change. All but the last are full, and full blocks of equal
content are one object, however they came about. A pickle holds each block once.
"""

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import total_ordering
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload
from weakref import WeakValueDictionary

from pydantic_core import core_schema

from etude.utils.sequences import common_prefix

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T", int, float)
BLOCK_SIZE = 512

_full_blocks: "WeakValueDictionary[int, array[Any]]" = WeakValueDictionary()


@total_ordering
class _BlockSequence(Sequence[T]):
    """It is read, sliced, added, compared and hashed as the tuple of its items is.

    A block is an array. Where an item does not fit one, as an image's patch does not, it is a tuple.
    """

    __slots__ = ("_blocks", "_hash", "_length")
    _TYPECODE: ClassVar[str]
    _DTYPE: ClassVar[str]
    _TUPLE: ClassVar[Any]
    _blocks: tuple[Any, ...]
    _hash: int | None
    _length: int

    def __new__(cls, items: Iterable[T] = ()) -> Self:
        return items if type(items) is cls else cls._of((), tuple(items))

    @classmethod
    def _of(cls, full: tuple[Any, ...], rest: Any) -> Self:
        """The `full` blocks, and then the items of `rest`, which is an array or a tuple."""
        length = len(full) * BLOCK_SIZE + len(rest)
        if 0 < len(rest) <= BLOCK_SIZE:
            return _from_blocks(cls, (*full, cls._block(rest)), length)
        parts: Iterator[Any] = (rest[start : start + BLOCK_SIZE] for start in range(0, len(rest), BLOCK_SIZE))
        return _from_blocks(cls, (*full, *map(cls._block, parts)), length)

    @classmethod
    def _block(cls, items: Any) -> Any:
        try:
            block = items if type(items) is array else array(cls._TYPECODE, items)
        except (OverflowError, TypeError):
            return items
        if len(block) < BLOCK_SIZE:
            return block
        known = _full_blocks.setdefault(hash(block.tobytes()), block)
        return known if known == block else block

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._blocks)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> T | Self:
        if not isinstance(index, slice):
            place = operator.index(index)
            if not -self._length <= place < self._length:
                raise IndexError(f"{type(self).__name__} index out of range")
            block, place = divmod(place % self._length, BLOCK_SIZE)
            return self._blocks[block][place]
        start, stop, step = index.indices(self._length)
        if step != 1:
            return self._of((), tuple(self)[index])
        if stop - start == self._length:
            return self
        if start == 0:
            full, rest = divmod(stop, BLOCK_SIZE)
            return self._of(self._blocks[:full], self._blocks[full][:rest] if rest else ())
        first, start_in_block = divmod(start, BLOCK_SIZE)
        items = self._joined(self._blocks[first : stop // BLOCK_SIZE + 1])
        return self._of((), items[start_in_block : start_in_block + max(stop - start, 0)])

    def __add__(self, other: "tuple[T, ...] | Self") -> Self:
        if not isinstance(other, (type(self), tuple)):
            return NotImplemented
        if not other:
            return self
        full = self._length // BLOCK_SIZE
        return self._of(self._blocks[:full], self._joined(self._blocks[full:] + type(self)(other)._blocks))

    def __radd__(self, other: tuple[T, ...]) -> Self:
        return type(self)(other) + self if isinstance(other, tuple) else NotImplemented

    def __mul__(self, times: int) -> Self:
        return self._of((), tuple(self) * times)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, type(self)):
            return self._length == other._length and self._blocks == other._blocks
        if isinstance(other, tuple):
            return self._length == len(other) and tuple(self) == other
        return NotImplemented

    def __lt__(self, other: "tuple[T, ...] | Self") -> bool:
        if not isinstance(other, (type(self), tuple)):
            return NotImplemented
        try:
            return self._blocks < type(self)(other)._blocks
        except TypeError:  # An array met a tuple.
            return tuple(self) < tuple(other)

    def __hash__(self) -> int:
        """It reads every item, so code that meets each turn of a long episode sorts instead."""
        if self._hash is None:
            self._hash = hash(tuple(self))
        return self._hash

    def __repr__(self) -> str:
        return f"{type(self).__name__}({tuple(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_blocks, (type(self), self._blocks, self._length)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]":
        import numpy as np

        if tuple in map(type, self._blocks):
            return np.concatenate(self._blocks, dtype=dtype or self._DTYPE, casting="unsafe")
        return np.frombuffer(b"".join(self._blocks), self._TYPECODE).astype(dtype or self._DTYPE)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: Any) -> core_schema.CoreSchema:
        plain = core_schema.plain_serializer_function_ser_schema(tuple)
        items = handler.generate_schema(cls._TUPLE)
        return core_schema.no_info_after_validator_function(cls, items, serialization=plain)

    def common_prefix(self, other: Sequence[T]) -> int:
        """For `utils.sequences.common_prefix`. Blocks that both hold are passed over unread."""
        own, theirs = self._blocks, type(self)(other)._blocks
        if not (own and theirs):
            return 0
        full = common_prefix(own[:-1], theirs[:-1])
        a, b = own[full], theirs[full]
        if type(a) is not type(b):
            a, b = tuple(a), tuple(b)
        return full * BLOCK_SIZE + common_prefix(a, b)

    @classmethod
    def _joined(cls, blocks: tuple[Any, ...]) -> Any:
        if tuple in map(type, blocks):
            return tuple(chain.from_iterable(blocks))
        return array(cls._TYPECODE, b"".join(blocks))


class TokenIds(_BlockSequence[int]):
    """Token ids, which act as a tuple does. `list(ids)` and `numpy.asarray(ids)` give copies."""

    __slots__ = ()
    _TYPECODE, _DTYPE, _TUPLE = "I", "int64", tuple[int, ...]


class Logprobs(_BlockSequence[float]):
    """Log-probabilities, which act as a tuple does. `list(values)` gives a copy."""

    __slots__ = ()
    _TYPECODE, _DTYPE, _TUPLE = "d", "float64", tuple[float, ...]


Ids = tuple[int, ...] | TokenIds


def _from_blocks(kind: type[_BlockSequence[Any]], blocks: tuple[object, ...], length: int) -> Any:
    sequence = object.__new__(kind)
    sequence._blocks, sequence._length, sequence._hash = blocks, length, None
    return sequence

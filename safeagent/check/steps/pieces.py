"""The pieces into which switches have cut a box of states. Each lane follows a box of its own.

Whatever is done here, every point that was in some piece stays in some piece. Only tightness is at stake.
"""

from typing import Any, NamedTuple

from safeagent.check.rules.program import SEAMS
from safeagent.check.steps import zonotope
from safeagent.check.steps.zonotope import Zonotope, one_of, zonotopes
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import floor, larger, smaller, some, where

MOST_PIECES = 32
LAW, JUMP = STAGES = range(2)  # The two stages of a sample at which a piece may be cut.

_SWITCH_COUNTS = 4.0  # Switches are counted modulo this, so that the pieces stay few.
_HASH_FACTOR, _HASHES = 131.0, 2.0**18


class History(NamedTuple):
    """Pieces with equal histories are merged. Any choice here is sound; a finer one is only tighter."""

    label: Any  # By stage: of the branch that was last taken.
    switches: Any  # By stage: how often that changed. For a very small box, a hash of when it did.
    across: Any  # By angle: it has been wrapped an odd number of times.


class Pieces(NamedTuple):
    """Slots for pieces. A slot holds a piece in those of its lanes that are `alive`."""

    sets: Zonotope
    alive: Any
    in_range: Any  # Its paths have stayed within the ranges.
    history: History


def slots(coordinates: int, generators: int) -> Pieces:
    """One more slot than MOST_PIECES, for the piece that is being made."""
    count = MOST_PIECES + 1
    label, switches = allocate(2, count, len(STAGES))
    history = History(label, switches, allocate(count, SEAMS, dtype=bool))
    alive, in_range = allocate(2, count, dtype=bool)
    return Pieces(zonotopes(count, coordinates, generators), alive, in_range, history)


@inline
def begin_history(history: History, slot: int) -> None:
    for stage in range(len(history.label[slot])):
        history.label[slot, stage], history.switches[slot, stage] = -1.0, 0.0
    for seam in range(SEAMS):
        history.across[slot, seam] = False


@inline
def _modulo(x: Any, period: float) -> Any:
    return x - period * floor(x / period)


@inline
def note_branch(history: History, slot: int, stage: int, label: int, wraps: int, sample: int, small: Any) -> None:
    """The piece has taken a branch with this label, which wraps the angles whose bits are set in `wraps`."""
    before = history.switches[slot, stage]
    counted, timed = _modulo(before + 1.0, _SWITCH_COUNTS), _modulo(_HASH_FACTOR * before + (sample + 1), _HASHES)
    history.switches[slot, stage] = where(history.label[slot, stage] == label, before, where(small, timed, counted))
    history.label[slot, stage] = label
    for seam in range(SEAMS):
        if wraps >> seam & 1:
            history.across[slot, seam] = ~history.across[slot, seam]


@subroutine
def copy_history(source: History, old: int, target: History, new: int, lanes: Any) -> None:
    for stage in range(len(source.label[old])):
        target.label[new, stage] = where(lanes, source.label[old, stage], target.label[new, stage])
        target.switches[new, stage] = where(lanes, source.switches[old, stage], target.switches[new, stage])
    for seam in range(SEAMS):
        target.across[new, seam] = (lanes & source.across[old, seam]) | (~lanes & target.across[new, seam])


@inline
def _on_the_same_side(history: History, a: int, b: int) -> Any:
    """Of the law's switches, and of every seam."""
    same = history.label[a, LAW] == history.label[b, LAW]
    for seam in range(SEAMS):
        first, second = history.across[a, seam], history.across[b, seam]
        same &= (first & second) | (~first & ~second)
    return same


@inline
def _have_equal_histories(history: History, a: int, b: int) -> Any:
    same = _on_the_same_side(history, a, b) & (history.label[a, JUMP] == history.label[b, JUMP])
    for stage in range(len(history.label[a])):
        same &= history.switches[a, stage] == history.switches[b, stage]
    return same


@subroutine
def _merge(pieces: Pieces, new: int, old: int, lanes: Any, lasting: int) -> None:
    """In these lanes the old piece becomes the box around both, and the new one is gone."""
    lanes &= pieces.alive[new] & pieces.alive[old]
    if some(lanes):
        added, kept = one_of(pieces.sets, new), one_of(pieces.sets, old)
        for k in range(len(kept.low)):
            kept.low[k] = where(lanes, smaller(added.low[k], kept.low[k]), kept.low[k])
            kept.high[k] = where(lanes, larger(added.high[k], kept.high[k]), kept.high[k])
        zonotope.restart(kept, lanes, lasting)
        pieces.in_range[old] &= pieces.in_range[new] | ~lanes
        pieces.alive[new] &= ~lanes


@inline
def _move(pieces: Pieces, new: int, old: int) -> None:
    """Move the new piece into the lanes that the old slot leaves free."""
    lanes = pieces.alive[new] & ~pieces.alive[old]
    if some(lanes):
        zonotope.take_lanes(one_of(pieces.sets, new), one_of(pieces.sets, old), lanes)
        copy_history(pieces.history, new, pieces.history, old, lanes)
        pieces.in_range[old] = (lanes & pieces.in_range[new]) | (~lanes & pieces.in_range[old])
        pieces.alive[old] |= lanes
        pieces.alive[new] &= ~lanes


@subroutine
def settle(pieces: Pieces, used: int, lasting: int) -> int:
    """Find a place for the piece that was made in slot `used`, and return how many slots are then in use."""
    for old in range(used):
        _merge(pieces, used, old, _have_equal_histories(pieces.history, used, old), lasting)
    for old in range(used):
        _move(pieces, used, old)
    if used < MOST_PIECES:
        return used + 1 if some(pieces.alive[used]) else used
    for old in range(used):  # There is no room, and every slot is taken in the lanes that are left.
        _merge(pieces, used, old, _on_the_same_side(pieces.history, used, old), lasting)
    _merge(pieces, used, used - 1, pieces.alive[used], lasting)
    return used

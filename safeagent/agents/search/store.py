"""The nodes of a search, in flat arrays: a hash table that merges equal rows, and a heap."""

from typing import Any

import numpy as np

from safeagent.compiling.jit import inline, kernel

Array = np.ndarray

_MIX = np.uint64(0x9E3779B97F4A7C15)
_FIRST_TABLE = 1 << 12
_BRANCHES = 4  # Of the heap. The keys of four children share a cache line.


@inline
def _slot(table: Array, bits: Array, rows: Array, row: int) -> int:
    """Where the table holds the node whose bits equal rows[row], or else the empty slot for it."""
    mixed = np.uint64(0)
    for j in range(rows.shape[1]):
        mixed = (mixed ^ rows[row, j] ^ (rows[row, j] >> np.uint64(32))) * _MIX
        mixed ^= mixed >> np.uint64(29)
    slot: Any = np.int64(((mixed * _MIX) >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))
    while table[slot] >= 0:
        same = True
        for j in range(rows.shape[1]):
            same &= bits[table[slot], j] == rows[row, j]
        if same:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@kernel
def _admit(table: Array, bits: Array, costs: Array, count: int, rows: Array, offers: Array) -> tuple[Array, int]:
    nodes = np.empty(len(rows), np.int64)
    for row in range(len(rows)):
        slot = _slot(table, bits, rows, row)
        if table[slot] < 0:
            for j in range(rows.shape[1]):
                bits[count, j] = rows[row, j]
            table[slot], costs[count] = count, np.inf
            count += 1
        nodes[row] = table[slot] if offers[row] < costs[table[slot]] else -1
        costs[table[slot]] = min(offers[row], costs[table[slot]])
    for row in range(len(rows)):
        if nodes[row] >= 0 and offers[row] > costs[nodes[row]]:
            nodes[row] = -1  # A later row of this batch did better still.
    return nodes, count


@kernel
def _rebuild(table: Array, bits: Array, count: int) -> None:
    for node in range(count):
        table[_slot(table, bits, bits, node)] = node


class Seen:
    """Each row met so far, and the least cost of reaching it. Pages of memory are taken only as they fill."""

    def __init__(self, width: int, capacity: int) -> None:
        self.rows, self.costs, self.capacity = np.empty((capacity, width)), np.empty(capacity), capacity
        self.clear()

    @staticmethod
    def bytes_per_node(width: int) -> int:
        return 8 * width + 8 + 6

    def clear(self) -> None:
        self.count, self._table = 0, np.full(_FIRST_TABLE, -1, np.int32)

    def admit(self, rows: Array, costs: Array) -> Array:
        """The node for each row that is new or cheaper than before, and -1 for the others. There must be room."""
        bits, needed = self.rows.view(np.uint64), self.count + len(rows)
        assert needed <= self.capacity
        if 3 * needed > 2 * len(self._table):
            del self._table
            self._table = np.full(min(6 * needed, 3 * self.capacity // 2 + 2), -1, np.int32)
            _rebuild(self._table, bits, self.count)
        nodes, self.count = _admit(self._table, bits, self.costs, self.count, rows.view(np.uint64), costs)
        return nodes


class Recent(Seen):
    """A Seen of at most `rows` rows and a quarter of `memory` bytes, which forgets everything when it is full."""

    def __init__(self, width: int, memory: float, rows: int) -> None:
        super().__init__(width, int(max(1, min(rows, memory / 4 / self.bytes_per_node(width)))))

    def improved(self, rows: Array, costs: Array) -> Array:
        """The indices of the rows that are not known to have been reached as cheaply."""
        if len(rows) > self.capacity:
            return np.arange(len(rows))
        if self.count + len(rows) > self.capacity:
            self.clear()
        return np.flatnonzero(self.admit(rows, costs) >= 0)


@kernel
def _push(keys: Array, nodes: Array, size: int, waiting: Array, new_keys: Array, new_nodes: Array) -> None:
    for i in range(len(new_nodes)):
        place = size + i
        while place > 0:
            above = (place - 1) // _BRANCHES
            if keys[above] < new_keys[i]:
                break
            keys[place], nodes[place], place = keys[above], nodes[above], above
        keys[place], nodes[place], waiting[new_nodes[i]] = new_keys[i], new_nodes[i], True


@kernel
def _pop(keys: Array, nodes: Array, size: int, waiting: Array, most: int, below: float) -> tuple[Array, int]:
    taken, count = np.empty(most, np.int64), 0
    while size and count < most and keys[0] < below:
        taken[count] = nodes[0]
        count += waiting[nodes[0]]
        waiting[nodes[0]] = False
        size -= 1
        place = 0
        while _BRANCHES * place + 1 < size:
            least = first = _BRANCHES * place + 1
            for child in range(first + 1, min(first + _BRANCHES, size)):
                least = child if keys[child] < keys[least] else least
            if not keys[least] < keys[size]:
                break
            keys[place], nodes[place], place = keys[least], nodes[least], least
        keys[place], nodes[place] = keys[size], nodes[size]
    return taken[:count], size


class Queue:
    """Nodes by least key. One that is pushed again comes out only once."""

    BYTES_PER_NODE = 13

    def __init__(self, capacity: int) -> None:
        self._keys, self._nodes = np.empty(capacity), np.empty(capacity, np.int32)
        self._waiting, self.size = np.zeros(capacity, bool), 0

    @property
    def least(self) -> float:
        return float(self._keys[0]) if self.size else np.inf

    def drain(self, nodes: int) -> Array:
        """Take out every node. None is numbered `nodes` or more."""
        waiting, self.size = np.flatnonzero(self._waiting[:nodes]), 0
        self._waiting[waiting] = False
        return waiting

    def push(self, keys: Array, nodes: Array) -> None:
        _push(self._keys, self._nodes, self.size, self._waiting, keys, nodes)
        self.size += len(nodes)

    def pop(self, most: int, below: float) -> Array:
        taken, self.size = _pop(self._keys, self._nodes, self.size, self._waiting, most, below)
        return taken

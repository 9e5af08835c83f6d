"""The programs that a frozen model keeps."""

from collections.abc import Hashable
from itertools import count

from convdrop._freeze.prepared import Prepared
from convdrop._program.constants import Constants

MOST_PROGRAMS = 64
# The bytes that the older programs may hold together: this, or the newest one's constants if those take more.
LEAST_ALLOWANCE = 32 << 20


class _Entry:
    __slots__ = ("prepared", "used")

    def __init__(self, prepared: Prepared, used: int) -> None:
        self.prepared, self.used = prepared, used


class Store:
    """It drops the least recently used programs. Any thread may `find` while one other thread runs `keep`."""

    def __init__(self, constants: Constants) -> None:
        self._constants, self._clock = constants, count()
        # It is replaced and never changed, so a reader needs no lock.
        self._entries: dict[Hashable, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable) -> Prepared | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.used = next(self._clock)
        return entry.prepared

    def latest(self) -> Prepared | None:
        entries = self._entries.values()
        return max(entries, key=lambda entry: entry.used).prepared if entries else None

    def keep(self, key: Hashable, prepared: Prepared) -> None:
        kept, counted = {key: _Entry(prepared, next(self._clock))}, set(prepared.constants)
        allowance = max(LEAST_ALLOWANCE, sum([slot.size for slot in counted]))
        for other, entry in sorted(self._entries.items(), key=lambda pair: -pair[1].used)[: MOST_PROGRAMS - 1]:
            slots = entry.prepared.constants - counted
            counted |= slots
            # The weights stay in any case.
            made = [slot for slot in slots if not self._constants.is_adopted(slot)]
            allowance -= entry.prepared.own_bytes + sum([slot.size for slot in made])
            if allowance < 0:
                break
            entry.prepared.drop_graph()
            kept[other] = entry
        self._entries = kept

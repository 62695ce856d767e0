"""The room that a runtime has for weights: who is in memory, and who must sleep for another.

Requests tell it nothing. It looks at the models only while one of them waits for room.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import anyio

from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.errors import LoadError, OverloadedError
from opstage.loader.store.store import WeightLease, weigh

PATIENCE = 0.5
"""Seconds to wait for a model to fall idle, before a busy one is made to take its turn."""
PIN_PATIENCE = 10.0
"""Seconds to wait for room that pins hold. Their holder may be the very caller that waits."""
_LOOK_EVERY = 0.005
_TIDY_EVERY = 0.1


class Tenant(Protocol):
    """A lazy model that is awake."""

    @property
    def idle(self) -> bool: ...

    @property
    def last_used(self) -> float: ...

    def divert(self, diverted: bool) -> None:
        """Have new requests wait, so that it falls idle, or let them through again."""

    def sleep(self) -> None: ...


@dataclass(eq=False)
class Place:
    """One version's weights. Its owner keeps these fields up to date, and the room reads them."""

    label: str
    weights: WeightLease
    stays: bool
    """Whether it never sleeps."""
    replaces: "Place | None" = None
    """Until a swap is complete, the old version, which may be in memory beyond the limit."""
    retiring: bool = False
    """Whether it goes once its requests and pins have ended."""
    pinned: bool = False
    tenant: Tenant | None = None
    leaving: bool = False


@dataclass(eq=False)
class _Claim:
    reply: Reply[None]
    since: float = field(default_factory=time.monotonic)


class Room:
    def __init__(self, supervisor: Supervisor, limit: int | None) -> None:
        self._supervisor, self._limit = supervisor, limit
        self._places: set[Place] = set()
        self._claims: dict[Place, _Claim] = {}
        """Oldest first."""
        self._diverted: dict[Place, float] = {}
        """Each with the time at which it was."""
        self._changed: anyio.Event | None = None
        """None unless its task runs."""

    @property
    def used(self) -> int:
        return _size(self._places)

    def check(self, place: Place) -> None:
        """Refuse a model that would not fit even if all others slept that can."""
        if why := self._why_never(place):
            raise LoadError(f"cannot load {place.label}: {why}")

    async def enter(self, place: Place) -> None:
        """Wait for its turn and for room. However this ends, `leave` must follow."""
        place.leaving = False
        if self._limit is None:
            return self._places.add(place)
        self._claims[place] = claim = _Claim(Reply())
        claim.reply.on_abandon = partial(self._claims.pop, place, None)
        self.look()
        await self._supervisor.wait(claim.reply)

    def leave(self, place: Place) -> None:
        self._places.discard(place)
        self._diverted.pop(place, None)
        if self._changed:
            self._changed.set()

    def look(self) -> None:
        """Also for a model that has woken, since it may share less than was hoped."""
        if self._changed:
            self._changed.set()
        elif self._limit is not None:
            self._changed = anyio.Event()
            self._supervisor.spawn(self._manage)

    async def _manage(self) -> None:
        try:
            while not self._supervisor.closing.is_set():
                self._changed, began = anyio.Event(), time.monotonic()
                if not self._advance():
                    return
                # However many models there are, looking takes a tenth of the loop's time at most.
                pause = _LOOK_EVERY if self._claims else _TIDY_EVERY
                with anyio.move_on_after(max(pause, 10 * (time.monotonic() - began))):
                    await self._changed.wait()
            self._grant_all()
        finally:
            self._changed = None

    def _grant_all(self) -> None:
        """The runtime is closing, so their next step is refused."""
        while self._claims:
            self._claims.popitem()[1].reply.resolve(None)

    def _advance(self) -> bool:
        """Serve the claims in order, past any that pins block. False if nothing is left to do."""
        for place, claim in list(self._claims.items()):
            others, waited = self._places - {place.replaces}, time.monotonic() - claim.since
            held = [p for p in others if p.stays or p.retiring or p.pinned]
            if self._fits([place, *others]):
                self._places.add(place)
                self._claims.pop(place).reply.resolve(None)
                self._end_diversions()
            elif self._fits([place, *held]):
                if not self._clear_out([place, *others]) and waited > PATIENCE:
                    self._divert(others)
                return True
            elif (why := self._why_never(place)) or waited > PIN_PATIENCE:
                why = why or self._why_held(held)
                self._claims.pop(place).reply.reject(OverloadedError(why))
        self._end_diversions()
        return not self._clear_out(self._lasting()) or bool(self._claims)

    def _lasting(self) -> list[Place]:
        replaced = {place.replaces for place in self._places}
        return [p for p in self._places if not (p.retiring or p in replaced)]

    def _clear_out(self, places: Iterable[Place]) -> bool:
        """Send idle ones to sleep, the least recently used first. True if the rest will fit."""
        staying = {place for place in places if not place.leaving}
        while not self._fits(staying):
            idle = [(place, tenant) for place, tenant in _movable(staying) if tenant.idle]
            if not idle:
                return False
            place, tenant = min(idle, key=lambda pair: pair[1].last_used)
            staying.remove(place)
            tenant.sleep()
        return True

    def _divert(self, places: Iterable[Place]) -> None:
        """One at a time, and another only if that one's runs go on and on."""
        now, busy = time.monotonic(), _movable(p for p in places if p not in self._diverted)
        if busy and now > max(self._diverted.values(), default=-math.inf) + PATIENCE:
            place, tenant = min(busy, key=lambda pair: pair[1].last_used)
            self._diverted[place] = now
            tenant.divert(True)

    def _end_diversions(self) -> None:
        while self._diverted:
            if tenant := self._diverted.popitem()[0].tenant:
                tenant.divert(False)

    def _fits(self, places: Iterable[Place]) -> bool:
        return self._limit is None or _size(places) <= self._limit

    def _why_never(self, place: Place) -> str | None:
        if self._limit is None:
            return None
        fixed = [p for p in self._lasting() if p.stays and p is not place.replaces]
        if self._fits([place, *fixed]):
            return None
        if not self._fits([place]):
            return (
                f"its weights take {_size([place]):,} bytes, and the runtime's weight_limit is "
                f"{self._limit:,}; raise the limit"
            )
        return (
            f"with the models that never sleep ({_names(fixed)}), the weights would take "
            f"{_size([place, *fixed]):,} bytes, and the runtime's weight_limit is {self._limit:,}; "
            "unload one of those, or raise the limit"
        )

    def _why_held(self, held: Iterable[Place]) -> str:
        pinned = _names(place for place in held if place.pinned or place.retiring)
        return (
            f"for {PIN_PATIENCE:g} s, pins or sequences of {pinned} have held the room that it "
            f"needs under a weight_limit of {self._limit:,} bytes; end one, or raise the limit"
        )


def _size(places: Iterable[Place]) -> int:
    return weigh({place.weights for place in places})


def _movable(places: Iterable[Place]) -> list[tuple[Place, Tenant]]:
    return [(p, p.tenant) for p in places if p.tenant and not (p.stays or p.pinned)]


def _names(places: Iterable[Place]) -> str:
    names = sorted({place.label for place in places})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

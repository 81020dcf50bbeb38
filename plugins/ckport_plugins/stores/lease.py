"""Files that say "in use", on stores that have no locks.

A lease names its holder's process and is rewritten every few seconds. It has lapsed when that process is known to be
gone, or when the rewriting has stopped.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import platform
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from ckport import Error
from ckport.text import printable

BEAT = 5.0  # seconds between renewals
SILENCE = 30.0  # seconds without one, on the clock of whoever waits
_SKEW = 900.0  # the same, where two machines' clocks must be compared
_ours: set[str] = set()  # the tokens that this process holds or waits with


class Files(Protocol):
    """What a lease needs from a store."""

    def url(self, path: str) -> str: ...

    def get(self, path: str) -> bytes | None: ...

    def put(self, path: str, content: bytes) -> None: ...

    def put_if_absent(self, path: str, content: bytes) -> bool: ...

    def release(self, path: str, is_mine: Callable[[], bool]) -> None: ...


class Holder(NamedTuple):
    machine: str
    pid: int
    token: str
    renewed: float

    @classmethod
    def new(cls) -> Holder:
        return cls(_machine(), os.getpid(), os.urandom(8).hex(), time.time())

    @classmethod
    def of(cls, store: Files, path: str) -> Holder | None:
        content = store.get(path)
        if content is None:
            return None
        try:
            machine, pid, token, renewed = json.loads(content)
            return cls(str(machine), int(pid), bytes.fromhex(token).hex(), float(renewed))
        except (ValueError, TypeError):  # half written, so only its silence can tell
            return cls("", 0, "", float("inf"))

    @property
    def process(self) -> tuple[str, int]:
        return self.machine, self.pid

    def encode(self) -> bytes:
        return json.dumps(self._replace(renewed=time.time())).encode()

    def is_gone(self) -> bool:
        if self.process == (_machine(), os.getpid()):  # removing it may have failed
            return self.token not in _ours
        if self.machine == _machine() and os.name == "posix":
            try:
                os.kill(self.pid, 0)
            except OSError as error:
                return isinstance(error, ProcessLookupError)
        return time.time() - self.renewed > _SKEW


@contextmanager
def holding(store: Files, path: str) -> Iterator[Holder | None]:
    """Hold the lease at `path`, after waiting for it. Yields the holder that it was taken from, if one had lapsed."""
    me, done, renewed = Holder.new(), threading.Event(), time.monotonic()

    def is_mine() -> bool:
        holder = Holder.of(store, path)
        return holder is not None and holder.token == me.token

    def renew() -> None:
        nonlocal renewed
        while not done.wait(BEAT):
            with suppress(Error):
                if not is_mine():
                    return
                store.put(path, me.encode())
                renewed = time.monotonic()

    def release() -> None:
        with suppress(Error):  # then it lapses
            if time.monotonic() - renewed < SILENCE / 2 or is_mine():
                store.release(path, is_mine)

    with ExitStack() as undo:
        _ours.add(me.token)
        undo.callback(_ours.discard, me.token)
        lapsed = _acquire(store, path, me)
        undo.callback(release)
        thread = threading.Thread(target=renew, name="ckport-lease", daemon=True)
        thread.start()
        undo.callback(thread.join)
        undo.callback(done.set)
        yield lapsed


def _acquire(store: Files, path: str, me: Holder) -> Holder | None:
    seen, since, pause = None, time.monotonic(), 0.02
    while not store.put_if_absent(path, me.encode()):
        holder = Holder.of(store, path)
        if holder != seen:
            seen, since = holder, time.monotonic()
        if holder is not None and holder.token == me.token:  # our own write, whose answer was lost
            break
        if holder is not None and (holder.is_gone() or time.monotonic() - since > SILENCE):
            with holding(store, f"{path}-{holder.token}"):  # of all who see it lapse, one takes over
                if Holder.of(store, path) == holder:
                    store.put(path, me.encode())
                    return holder
        time.sleep(pause * random.uniform(0.5, 1))
        if pause < 1.0 <= pause * 1.5:  # once, after about two seconds
            logging.getLogger("ckport").warning("ckport: waiting for the holder of %s", printable(store.url(path)))
        pause = min(pause * 1.5, 1.0)
    return None


@cache
def _machine() -> str:
    """Equal for two processes only if each can see the other's process id."""
    facts = [platform.node()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

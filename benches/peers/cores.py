"""Keeps two virtual cores the same distance apart for a whole run.

A hypervisor places a core anew when it has idled, sometimes beside the other and sometimes on
another die. That changes every library's time several times over, and so would decide the ratios.
"""

import atexit
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from commands import CACHE, HERE, Failure, run

T = TypeVar("T")
ATTEMPTS = 200
RETURN_ATTEMPTS = 3000
"""A place that has been seen once is worth a longer wait, or the whole run would be lost."""


class HeldCores:
    def __init__(self, wanted_ns: int) -> None:
        CACHE.mkdir(parents=True, exist_ok=True)
        self._program, self._wanted_ns = CACHE / "cores", wanted_ns
        run(["cc", "-O2", "-Wall", "-pthread", HERE / "cores.c", "-o", self._program])
        self.distances_ns: list[int] = []
        self._hold()
        atexit.register(self._release)
        self._find_place()

    def steadily(self, measure: Callable[[], T]) -> T:
        """Measures again if the cores turn out to have moved."""
        for _ in range(ATTEMPTS):
            result = measure()
            if self._is_in_place():
                return result
            self._find_place()
        raise Failure("the cores keep moving")

    @contextmanager
    def released(self) -> Iterator[None]:
        self._release()
        yield
        self._hold()
        self._find_place()

    def _find_place(self) -> None:
        for _ in range(RETURN_ATTEMPTS if self.distances_ns else ATTEMPTS):
            if self._is_in_place():
                return
            self._release()
            time.sleep(0.2)
            self._hold()
        raise Failure(f"the cores are never about {self._wanted_ns} ns apart")

    def _is_in_place(self) -> bool:
        distance_ns = int(run([self._program, "distance"]))
        is_in_place = self._wanted_ns / 1.5 <= distance_ns <= self._wanted_ns * 1.5
        self.distances_ns += [distance_ns] if is_in_place else []
        return is_in_place

    def _hold(self) -> None:
        self._holder = subprocess.Popen([self._program, "hold"])

    def _release(self) -> None:
        self._holder.kill()
        self._holder.wait()

"""Limits the CPU time that a replica spends on its siblings while it has requests of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Pacer:
    """Is shared by all threads that give. Together they use at most `cpus` while it is serving."""

    def __init__(self, cpus: float, is_serving: Callable[[], bool]) -> None:
        self._cpus, self._is_serving = cpus, is_serving
        self._lock = threading.Lock()
        self._free_at_s = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        """Measures the CPU time of a short step, and then sleeps until that has been earned."""
        began_s, cpu_before_s = time.monotonic(), time.thread_time()
        yield
        if self._is_serving():
            cost_s = (time.thread_time() - cpu_before_s) / self._cpus
            with self._lock:
                due_s = self._free_at_s = max(self._free_at_s, began_s) + cost_s
            time.sleep(max(0.0, due_s - time.monotonic()))

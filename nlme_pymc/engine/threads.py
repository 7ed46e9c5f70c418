"""Share a kernel's subjects among threads."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

# Waking a thread takes tens of microseconds, which shorter calls do not repay.
_WORTH_SHARING = 4e-4


def count_cores(cores: int | None) -> int:
    if cores is None:
        usable = getattr(os, "sched_getaffinity", None)
        return len(usable(0)) if usable else os.cpu_count() or 1
    if isinstance(cores, bool) or not isinstance(cores, int) or cores < 1:
        raise ValueError(f"cores must be a whole number, 1 or more, not {cores!r}.")
    return cores


@cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="nlme_pymc")


class Threads:
    def __init__(self, cores: int | None) -> None:
        self.cores = count_cores(cores)
        self._seconds: dict[Any, float] = {}

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Call ``kernel(first, stride, *arguments)`` so that every subject is covered."""
        stride = self.cores if self._seconds.get(kernel, 1.0) > _WORTH_SHARING else 1
        began = time.perf_counter()
        others = [
            _pool(os.getpid(), self.cores - 1).submit(kernel, first, stride, *arguments)
            for first in range(1, stride)
        ]
        kernel(0, stride, *arguments)
        self._seconds[kernel] = (time.perf_counter() - began) * stride
        for other in others:
            other.result()

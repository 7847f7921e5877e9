"""Shares the host's cores and memory between PyTorch and the compilers that run beside it."""

from collections.abc import Callable
from threading import Lock

import torch

from qnn_llama.memory import release_freed_memory

Advance = Callable[[], None]


class SharedCores:
    """While entered, PyTorch leaves a core to each running compiler: its threads spin when one is held up."""

    def __init__(self, compilers: int, stages: int) -> None:
        self._compilers, self._stages_left = compilers, stages
        self._threads = torch.get_num_threads()
        self._lock = Lock()

    def __enter__(self) -> None:
        self._adjust()

    def __exit__(self, *_: object) -> None:
        torch.set_num_threads(self._threads)

    def counting(self, advance: Advance) -> Advance:
        """For the compilers' threads to call after each stage."""

        def count() -> None:
            with self._lock:
                self._stages_left -= 1
            advance()

        return count

    def adjusting(self, advance: Advance) -> Advance:
        """For PyTorch's thread to call between steps, as no other thread can change its share."""

        def adjust() -> None:
            release_freed_memory()  # else the heap's holes add up, layer by layer
            self._adjust()
            advance()

        return adjust

    def _adjust(self) -> None:
        torch.set_num_threads(max(1, self._threads - min(self._compilers, self._stages_left)))

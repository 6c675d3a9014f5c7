"""Arrays that a stream may still be using, though their owner has let go of them."""

import threading
from collections import deque
from collections.abc import Callable


class InFlight:
    def __init__(self) -> None:
        self._kept: deque[tuple[Callable[[], bool], object]] = deque()
        self._lock = threading.Lock()

    def keep(self, arrays: object, until: Callable[[], bool]) -> None:
        """Hold them until a later call finds `until()` true. Nothing waits, and no thread is started."""
        with self._lock:
            while self._kept and self._kept[0][0]():
                self._kept.popleft()
            self._kept.append((until, arrays))

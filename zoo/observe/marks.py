"""What hot paths tell whoever is measuring. While nobody is, a mark costs one look at a global."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from ctypes import Structure
from typing import Protocol


class Listener(Protocol):
    thread: int  # whose phases it times

    def phase(self, name: str) -> AbstractContextManager[object]: ...


class Watcher(Protocol):
    """Sees the native ops, which torch's dispatcher does not."""

    def launch(self, args: Structure) -> AbstractContextManager[object]: ...

    def paused(self) -> AbstractContextManager[object]: ...


listeners: list[Listener] = []
watcher: Watcher | None = None

_UNMARKED = nullcontext()
_thread = threading.local()


def phase(name: str) -> AbstractContextManager[object]:
    """Around a part of a step, such as "forward". A phase inside another belongs to the outer one."""
    return _phase(name) if listeners and not getattr(_thread, "is_in_phase", False) else _UNMARKED


def unwatched() -> AbstractContextManager[object]:
    """Around work that is not the caller's, such as the capture of a CUDA graph."""
    return _UNMARKED if watcher is None else watcher.paused()


@contextmanager
def _phase(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        _thread.is_in_phase = True
        stack.callback(setattr, _thread, "is_in_phase", False)
        for listener in list(listeners):
            if listener.thread == threading.get_ident():
                stack.enter_context(listener.phase(name))
        yield

"""Which tools must stay on the calling thread, and how they are interrupted there.

A SQLite connection works only on the thread that opened it, and signals only on the main one.
Whether a tool uses either is read from its code before it ever runs.
"""

import gc
import inspect
import signal
import sqlite3
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType, FunctionType, ModuleType

from guessgym.background import is_async

_BOUND_TO_A_THREAD = (sqlite3, sqlite3.connect, signal, signal.signal)
_MOST_OBJECTS_SEARCHED = 200_000
_LONGEST_CONTAINER_SEARCHED = 1_000  # a longer one is taken to hold only data


class TimedOut(BaseException):
    """A call passed its time limit. It is no `Exception`, so that the tool does not catch it."""


def needs_calling_thread(function: Callable[..., object]) -> bool:
    """Return whether a plain function uses SQLite or signals, or says that it needs the thread."""
    if is_async(function):
        return False
    if hasattr(function, "on_calling_thread"):
        return bool(function.on_calling_thread)
    for value in _reachable_from([function], _package_of(function.__module__)):
        if _is_connection(value) or any(value is bound for bound in _BOUND_TO_A_THREAD):
            return True
    return False


@contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` if the block runs too long.

    Its SQLite queries are stopped on any thread. Other code can only be stopped by a signal, and
    so only on the main thread of a Unix process.
    """
    thread = threading.get_ident()
    can_signal = threading.current_thread() is threading.main_thread() and sys.platform != "win32"
    expired = threading.Event()

    def interrupt() -> None:
        expired.set()
        _stop_queries(thread)
        if can_signal:
            signal.pthread_kill(thread, signal.SIGALRM)

    timer = threading.Timer(seconds, interrupt)
    timer.daemon = True
    with ExitStack() as cleanup:
        if can_signal:
            previous = signal.signal(signal.SIGALRM, _raise_timed_out)
            cleanup.callback(signal.signal, signal.SIGALRM, previous or signal.SIG_DFL)
        timer.start()
        cleanup.callback(timer.join)
        cleanup.callback(timer.cancel)
        try:
            yield
        except Exception:
            if not expired.is_set():
                raise
    if expired.is_set():
        raise TimedOut


def _raise_timed_out(number: int, frame: FrameType | None) -> None:
    raise TimedOut


def _stop_queries(thread: int) -> None:
    """Interrupt the connections that the tool which is running on this thread can reach."""
    roots: list[object] = []
    frame = sys._current_frames().get(thread)
    while frame and _package_of(frame.f_globals.get("__name__")) != "guessgym":
        roots += frame.f_locals.values()
        roots += [frame.f_globals.get(name) for name in frame.f_code.co_names]
        frame = frame.f_back
    for value in _reachable_from(roots, own_package=""):
        if _is_connection(value):
            with suppress(sqlite3.ProgrammingError):  # it is closed
                value.interrupt()  # type: ignore[attr-defined]


def _is_connection(value: object) -> bool:
    return issubclass(type(value), sqlite3.Connection)  # `isinstance` would wake lazy proxies


def _reachable_from(roots: list[object], own_package: str) -> Iterator[object]:
    """Yield the objects that these can use, nearest first."""
    waiting = deque(roots)
    seen = {id(root): root for root in roots}
    while waiting:
        value = waiting.popleft()
        yield value
        if len(seen) > _MOST_OBJECTS_SEARCHED:
            continue
        for used in _used_by(value, own_package):
            # What the collector does not track, such as a row of texts, holds no connection.
            if gc.is_tracked(used) and id(used) not in seen:
                seen[id(used)] = used
                waiting.append(used)


def _used_by(value: object, own_package: str) -> list[object]:
    """Return what an object holds, and what its code names, unless that is a library's code."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return []  # only the attributes that some code names count
    if issubclass(kind, type):
        is_users = _is_users_module(getattr(value, "__module__", None), own_package)
        return gc.get_referents(value) if is_users else []
    if kind is FunctionType and inspect.isfunction(value):
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if _is_users_module(value.__globals__.get("__name__"), own_package):
            return [*held, *_named_by(value, own_package)]
        return list(held)
    contents = gc.get_referents(value)
    return contents if len(contents) <= _LONGEST_CONTAINER_SEARCHED else []


def _named_by(function: FunctionType, own_package: str) -> list[object]:
    """Return the globals that a function names, also through the user's other modules."""
    names = _names_in(function.__code__)
    named: list[object] = [sqlite3] if "sqlite3" in names else []  # it may import that itself
    namespaces = [function.__globals__]
    for namespace in namespaces:  # the list grows as modules are found
        for value in [namespace[name] for name in names if name in namespace]:
            named.append(value)
            if type(value) is not ModuleType or not _is_users_module(value.__name__, own_package):
                continue
            if all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))
    return named


def _names_in(code: CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant)
    return names


def _is_users_module(name: str | None, own_package: str) -> bool:
    """Return whether a module is in the tool's own package, or is no installed library."""
    package = _package_of(name)
    if package == own_package:
        return True
    if package in sys.stdlib_module_names or package == "guessgym":
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]

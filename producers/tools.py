"""Wrapping a function, coroutine or generator so that each call goes through a Guard."""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing, suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, Self

from execproof.policies.forking import unforked
from execproof.policies.functions.unread import UNREAD
from execproof.producers.call import Call, ToolOptions, checked_name
from execproof.producers.capture import MAX_CHARS, capture
from execproof.producers.nesting import OPTIONS
from execproof.producers.trace import active
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json

if TYPE_CHECKING:
    from execproof.producers.guard import Guard

Binder = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]
_AsyncGenerating = Callable[..., AsyncGenerator[Any, Any]]


def binder(function: Callable[..., Any], static: bool = False) -> Binder:
    """Arguments by name, with defaults, without `self` or `cls`, and with `**kwargs` spread out.

    A missing or unknown argument is left for policy to deny, or else for the function to refuse.
    """
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    names = [parameter.name for parameter in parameters]
    in_class = "." in getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
    is_method = in_class and not (static or inspect.ismethod(function))
    receiver = names[0] if is_method and names[:1] in (["self"], ["cls"]) else None
    spread = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
    if spread:
        names.pop()
    plain = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)
    positional = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) if plain else -1
    known = frozenset(names)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        # Signature.bind costs as much as the rest of the decision, so it is kept for the unusual.
        params = dict(zip(names, args), **kwargs) if args else kwargs.copy()  # noqa: B905
        if (
            len(args) <= positional
            and len(params) == len(args) + len(kwargs)
            and (spread or known >= params.keys())
        ):
            for name in defaults:
                params.setdefault(name, defaults[name])
        else:
            # A decorator below this one may take keywords that the signature does not show.
            unlisted = {} if spread else {name: kwargs[name] for name in kwargs if name not in known}
            bound = signature.bind_partial(*args, **{n: kwargs[n] for n in kwargs if n not in unlisted})
            bound.apply_defaults()
            params = bound.arguments | unlisted
            if spread and not params[spread].keys() & (params.keys() - {spread}):
                params |= params.pop(spread)
        if receiver:
            params.pop(receiver, None)
        return params

    return bind


def guarded(
    guard: "Guard", function: Any, name: str | None, options: ToolOptions, static: bool = False
) -> Any:
    if isinstance(function, staticmethod | classmethod):
        inner = guarded(guard, function.__func__, name, options, isinstance(function, staticmethod))
        return type(function)(inner)
    if not callable(function):
        raise InputError(f"guard.tool takes a function, not {type(function).__name__}; give a name as name=")
    named = getattr(function, "func", function) if isinstance(function, functools.partial) else function
    tool = checked_name(name or getattr(named, "__name__", type(named).__name__), "a tool")
    bind = binder(function, static)

    # Coroutines and generators are decided when they start to run, on the arguments as they are then.
    def admitted(*args: Any, **kwargs: Any) -> Awaitable[Call]:
        return guard.abegin(tool, bind(args, kwargs), options=options)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _await(await admitted(*args, **kwargs), lambda: function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call = guard.admit(tool, bind(args, kwargs), options)
        return (yield from _relay(call, lambda: function(*args, **kwargs)))

    def plain(*args: Any, **kwargs: Any) -> Any:
        call = guard.admit(tool, bind(args, kwargs), options)
        token = active.set(call.trace) if active.get() is None else None  # as _Inside does, at less cost
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            if token:
                active.reset(token)
        if type(result) in _LAZY:
            return _follow(call, result)
        call.finish(result)
        return result

    body = function if inspect.isroutine(named) or inspect.isclass(named) else function.__call__
    wrapper: Any = plain
    if inspect.iscoroutinefunction(body):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(body):
        wrapper = _async_relay(admitted, function)
    elif inspect.isgeneratorfunction(body):
        wrapper = generator
    setattr(functools.update_wrapper(wrapper, function), OPTIONS, options)
    return wrapper


class _Inside:
    """While a tool that was called outside any trace runs, the tools that it calls join its trace."""

    def __init__(self, call: Call) -> None:
        self._trace = call.trace if active.get() is None else None

    def __enter__(self) -> None:
        self._token = active.set(self._trace) if self._trace else None

    def __exit__(self, *exception: object) -> None:
        if self._token:
            self._trace = active.get()  # a generator may yield inside a trace of its own
            with suppress(ValueError):  # the garbage collector closes it in another context
                active.reset(self._token)


async def _await(call: Call, start: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with _Inside(call):
            result = await start()
    except BaseException as error:
        call.raised(error)
        raise
    if type(result) in _LAZY:
        return _follow(call, result)
    call.finish(result)
    return result


def _follow(call: Call, lazy: Any) -> Any:
    """The function returned a coroutine or generator, so its real result is still to come."""
    follower = _LAZY[type(lazy)](call, lambda: lazy)
    weakref.finalize(follower, call.release)
    return follower


class _Stream:
    """What a generator has yielded, which ends the call with its `with` block.

    Text is joined, so that a number split over chunks is seen whole.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        # A result policy judges the whole, so then nothing is handed over until the end.
        self.held: list[Any] | None = [] if call.result_may_be_withheld else None
        self._snapshots: list[Any] = []
        self._size = 0
        self.inside = _Inside(call)
        self.returned: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call, items = self._call, self._items()
        if error is not None and not isinstance(error, GeneratorExit):
            call.raised(error, items if self.held is None else None)
            return
        call.finish(items if self.returned is None else {"yielded": items, "returned": self.returned})
        if self.held is not None and self._size > MAX_CHARS:
            raise OverflowError(f"{call.tool} yielded more than a result policy can judge")

    def add(self, item: Any) -> bool:
        """False once a held stream is too long to judge."""
        if self._size <= MAX_CHARS:
            with unforked.lock:
                snapshot = capture(item)
            self._snapshots.append(snapshot)
            self._size += 32 + len(snapshot if type(snapshot) is str else to_json(snapshot))
        if self.held is not None:
            self.held.append(item)
        return self.held is None or self._size <= MAX_CHARS

    def _items(self) -> Any:
        items = self._snapshots
        if self._size > MAX_CHARS:
            return [*items, {UNREAD: f"a stream of over {MAX_CHARS:,} characters"}]
        return "".join(items) if items and all(type(item) is str for item in items) else items


def _relay(call: Call, start: Callable[[], Generator[Any, Any, Any]]) -> Generator[Any, Any, Any]:
    """Run a generator as the body of an admitted call."""
    with _Stream(call) as stream, closing(start()) as items:
        resume: Any = items.send
        value = None
        while True:
            try:
                with stream.inside:
                    item = resume(value)
            except StopIteration as stop:
                stream.returned = stop.value
                break
            if not stream.add(item):
                break
            if stream.held is None:
                try:
                    resume, value = items.send, (yield item)
                except Exception as thrown:
                    resume, value = items.throw, thrown
    for item in stream.held or ():
        yield item
    return stream.returned


def _async_relay(admitted: Callable[..., Awaitable[Call]], function: _AsyncGenerating) -> _AsyncGenerating:
    """`_relay` with awaits. It makes the wrapper itself, since async generators have no `yield from`."""

    async def relay(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _Stream(await admitted(*args, **kwargs)) as stream:
            async with aclosing(function(*args, **kwargs)) as items:
                resume: Any = items.asend
                value = None
                while True:
                    try:
                        with stream.inside:
                            item = await resume(value)
                    except StopAsyncIteration:
                        break
                    if not stream.add(item):
                        break
                    if stream.held is None:
                        try:
                            resume, value = items.asend, (yield item)
                        except Exception as thrown:
                            resume, value = items.athrow, thrown
        for item in stream.held or ():
            yield item

    return relay


def _relay_async_generator(call: Call, start: _AsyncGenerating) -> AsyncGenerator[Any, Any]:
    async def admitted() -> Call:
        return call

    return _async_relay(admitted, start)()


_LAZY: dict[type, Callable[[Call, Callable[[], Any]], Any]] = {
    CoroutineType: _await,
    GeneratorType: _relay,
    AsyncGeneratorType: _relay_async_generator,
}

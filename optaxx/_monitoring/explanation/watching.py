"""Seeing each link's `update` being called.

`optax.chain` is a closure, which nothing can look into. But Python tells a profiler of every call
and return, and with `jit` turned off, the arguments and results are real arrays.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType

import jax
import optax
from jax.extend.core import get_opaque_trace_state

from optaxx._dtypes import is_float, shape_of
from optaxx._monitoring.explanation import measuring
from optaxx._monitoring.explanation.measuring import Flow
from optaxx._state import search, wrapping
from optaxx._state.classes import LazyState, StackState
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import paths
from optaxx._types import T, Tree

_HAVE_NO_LINKS = {"jax", "jaxlib", "numpy", "optaxx", *sys.stdlib_module_names}
_PLUMBING = "optax.with_extra_args_support", "optax.identity"


@dataclasses.dataclass
class Link:
    """One transformation, and what it did to each leaf that it was given."""

    name: str
    state: Tree
    label: str = ""  # Of its group, or its name in a `named_chain`.
    flows: dict[str, Flow] = dataclasses.field(default_factory=dict)
    inner: list["Link"] = dataclasses.field(default_factory=list)

    def total(self) -> Flow:
        return measuring.added(self.flows.values())

    def walk(self, depth: int = 0) -> Iterator[tuple["Link", int]]:
        """Yields this link and all inside it, in the order of their calls, each with its depth."""
        yield self, depth
        for link in self.inner:
            yield from link.walk(depth + 1)


def watch(update: Callable[[], T], grads: Tree) -> tuple[T, list[Link]]:
    """Returns the result of an update, and the outermost links that it called."""
    watcher = _Watcher(grads)
    previous = sys.getprofile()
    with jax.disable_jit():
        sys.setprofile(watcher)
        try:
            result = update()
            if sys.getprofile() is not watcher:
                raise RuntimeError("explain could not see every link: its profiler was turned off.")
        finally:
            # The profiler of `cProfile` is no function, and sets itself.
            getattr(previous, "enable", lambda: sys.setprofile(previous))()
    return result, watcher.calls[0].link.inner


@dataclasses.dataclass
class _Call:
    frame: FrameType | None
    link: Link
    given: dict[str, Leaf]


class _Watcher:
    """The profiler. `calls` has the links that are running, after a stand-in for the caller."""

    def __init__(self, grads: Tree) -> None:
        self.calls = [_Call(None, Link("", None), float_leaves(grads))]
        self._trace = get_opaque_trace_state()

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        if event == "call":
            self._enter(frame)
        elif event == "return" and frame is self.calls[-1].frame:
            self._leave(result)

    def _enter(self, frame: FrameType) -> None:
        name = _name_of(frame)
        if name is None or name in _PLUMBING:
            return
        code = frame.f_code
        arguments = [x for x in code.co_varnames[: code.co_argcount] if x != "self"]
        if len(arguments) < 2:
            return
        updates, state = (frame.f_locals[x] for x in arguments[:2])

        # A user's link may keep bare arrays as its state. Then only its name shows what it is.
        is_a_users_update = "update" in code.co_name and not name.startswith("optax.")
        try:
            if not (is_a_users_update or paths.has_state(state) or not jax.tree.leaves(state)):
                return
            given = float_leaves(updates)
        except (TypeError, ValueError):  # It is some other function, whose arguments are no trees.
            return
        has_our_leaves = given and given.keys() <= self.calls[0].given.keys()
        if has_our_leaves and get_opaque_trace_state() == self._trace:  # Else it is only traced.
            self.calls.append(_Call(frame, Link(name, state), given))

    def _leave(self, result: object) -> None:
        call = self.calls[-1]
        link = call.link
        out = float_leaves(result[0]) if type(result) is tuple and len(result) == 2 else {}
        with jax.disable_jit(False):
            for path in filter(out.__contains__, call.given):
                if shape_of(out[path]) == shape_of(call.given[path]):
                    link.flows[path] = self._flow(path, out[path], len(self.calls) - 1)
        self.calls.pop()

        outer = self.calls[-1].link
        if not link.flows:  # It only looked like a link.
            outer.inner += link.inner
            return
        link.label = _label(outer.state, link.state)
        outer.inner.append(_tidied(link))

    def _flow(self, path: str, out: Leaf, depth: int) -> Flow:
        """Measures a result of the call at this depth.

        Inside `lazy` or `per_layer` it is only a part of the leaf. So it is compared with the first
        value that had its shape, which in turn may point with the gradient or against it.
        """
        shapes = [shape_of(call.given[path]) if path in call.given else None for call in self.calls]
        first = shapes.index(shape_of(out))
        flow = measuring.flow(out, self.calls[depth].given[path], self.calls[first].given[path])
        if first and self._flow(path, self.calls[first - 1].given[path], first - 1).slope < 0:
            return flow._replace(slope=-flow.slope)
        return flow


def float_leaves(tree: Tree) -> dict[str, Leaf]:
    return {paths.dotted(path): x for path, x in paths.arrays(tree) if is_float(x)}


def _name_of(frame: FrameType) -> str | None:
    """Returns the name of the transformation whose update this may be."""
    if name := wrapping.name_of_link(frame):
        return name
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in _HAVE_NO_LINKS or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return None
    words = frame.f_code.co_qualname.replace(".<locals>", "").split(".")
    if package == "optax":
        return "chain" if words[0] == "chain" else f"optax.{words[0]}"
    return words[-2] if len(words) > 1 and "update" in words[-1] else words[-1]


def _label(outer_state: Tree, state: Tree) -> str:
    groups = getattr(outer_state, "inner_states", outer_state)
    if not isinstance(groups, Mapping):
        return ""
    labels = (key for key, own in groups.items() if any(x is state for x, _ in search.walk(own)))
    return str(next(labels, ""))


def _tidied(link: Link) -> Link:
    """Returns a link with one row for what the user wrote as one."""
    if isinstance(link.state, StackState) and link.inner:
        return dataclasses.replace(_joined(link.inner, list), label=link.label)
    if isinstance(link.state, LazyState) and link.inner:
        # A table that is split is stepped in rounds, each of which repeats the dense leaves.
        link.inner = [_joined(link.inner, set)]
    if len(link.inner) != 1:
        return link
    (inner,) = link.inner
    is_a_group = link.label and isinstance(link.state, optax.MaskedState)
    if is_a_group or link.name == "chain":
        return dataclasses.replace(inner, label=link.label)
    if inner.name == link.name and inner.state is link.state:
        link.inner = inner.inner
    return link


def _joined(calls: list[Link], counted: Callable[[Iterable[Flow]], Iterable[Flow]]) -> Link:
    """Returns one link for several calls of it, on different parts of the leaves."""
    flows = {}
    for path in calls[0].flows:
        flows[path] = measuring.added(counted(x.flows[path] for x in calls if path in x.flows))
    inner = [_joined([*same], counted) for same in zip(*(x.inner for x in calls), strict=False)]
    return dataclasses.replace(calls[0], flows=flows, inner=inner)

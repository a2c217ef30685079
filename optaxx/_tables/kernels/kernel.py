"""An operation that has a native form for a CPU, and a twin in plain JAX for everything else.

One trace may be lowered for any device, or exported. So the trace holds a primitive that stands for
both forms, and the choice is made when it is lowered. `vmap` and derivatives go by the twin,
unless the kernel has rules for them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, cast

import jax
import jax.core
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optaxx._backends import meshes
from optaxx._tables.kernels import library
from optaxx._types import Structure, T, Tree

P = ParamSpec("P")

_NATIVE_DTYPES = {"float32", "float16", "bfloat16", "int32", "int8", "uint8", "bool"}
# The operations whose result XLA has to keep in memory anyway.
_STORING = {"case", "constant", "custom_call", "optimization_barrier", "scatter", "while"}

library.register_if_safe()


class Kernel(Generic[P, T]):
    """Is called as its twin is. Arrays go by position, and static options by keyword.

    Args:
        name: The name of the primitive in a jaxpr.
        twin: The operation in plain JAX. It defines the result.
        native: The same by way of `library`.
        shapes: Gives a `jax.ShapeDtypeStruct` for each result, from the shapes of the arguments.
        looks_up: Whether the arguments start with a table, and the ids of the rows to read from it.
    """

    def __init__(
        self,
        name: str,
        twin: Callable[P, T],
        native: Callable[P, T],
        shapes: Callable[..., Tree],
        *,
        looks_up: bool = False,
    ) -> None:
        self.name = name
        self.twin = twin
        self._native = native
        self._shapes = shapes
        self._looks_up = looks_up

        self._primitive = Primitive(name)
        self._primitive.multiple_results = True
        self._primitive.def_abstract_eval(self._abstract_eval)
        self._primitive.def_impl(self._run)
        # A rule that JAX caches is not shown where its operands come from.
        mlir.register_lowering(self._primitive, self._lower, cacheable=False)
        batching.fancy_primitive_batchers[self._primitive] = self._batch_if_mapped
        ad.primitive_jvps[self._primitive] = self._jvp
        ad.primitive_transposes[self._primitive] = self._transpose

    def __call__(self, *args: P.args, **options: P.kwargs) -> T:
        arrays, structure = jax.tree.flatten(args)
        if not meshes.mesh_of(*arrays).empty:  # Only the twin knows how its result is split.
            return self.twin(*args, **options)
        results = self._primitive.bind(*arrays, structure=structure, **options)
        return cast(T, tuple(results) if len(results) > 1 else results[0])

    def _abstract_eval(self, *arrays: object, **params: object) -> list[jax.core.ShapedArray]:
        results = _call_flat(self._shapes, *arrays, **params)
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]

    def _run(self, *arrays: jax.Array, **params: object) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _bind_jitted(self._primitive, tuple(params.items()), *arrays)

    def _lower(
        self, context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: object
    ) -> Sequence[mlir.ir.Value]:
        form = self._native if self._suits(context, operands) else self.twin
        return mlir.lower_fun(functools.partial(_call_flat, form))(context, *operands, **params)

    def _suits(self, context: mlir.LoweringRuleContext, operands: Sequence[mlir.ir.Value]) -> bool:
        """Whether the native form can be used here, and is the better one."""
        if not _is_for_one_cpu(context.module_context):
            return False
        arrays = cast(Sequence[jax.core.ShapedArray], context.avals_in)
        if not all(x.size and x.dtype.name in _NATIVE_DTYPES for x in arrays):
            return False
        # From `table.astype(...)`, XLA computes only the rows that the twin reads. For the native
        # form it would have to compute the whole table.
        if self._looks_up and arrays[0].shape[0] > arrays[1].size and not _is_stored(operands[0]):
            return False
        return library.why_unavailable() is None

    def _batch_if_mapped(
        self, _: object, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[list[jax.Array], Sequence[int | None]]:
        if any(axis is not None for axis in axes):
            return self._batch(arrays, axes, **params)
        results = self._primitive.bind(*arrays, **params)
        return results, [None] * len(results)

    def _batch(
        self, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[list[jax.Array], list[int]]:
        twin = functools.partial(_call_flat, self.twin, **params)
        results = jax.vmap(twin, tuple(axes))(*arrays)
        return results, [0] * len(results)

    def _jvp(
        self, arrays: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: object
    ) -> tuple[list[jax.Array], list[object]]:
        places = _moving(tangents)
        twin = self._twin_of(places, arrays, params)
        _, changes = jax.jvp(twin, [arrays[i] for i in places], [tangents[i] for i in places])
        results = self._primitive.bind(*arrays, **params)
        return results, [_symbolic_if_float0(change) for change in changes]

    def _transpose(
        self, cotangents: Sequence[jax.Array], *arrays: jax.Array, **params: object
    ) -> list[jax.Array | None]:
        places = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
        twin = self._twin_of(places, arrays, params)
        transposed = jax.linear_transpose(twin, *(arrays[i].aval for i in places))
        found = transposed([ad.instantiate_zeros(x) for x in cotangents])
        return _with_entries([None] * len(arrays), places, found)

    def _twin_of(
        self, places: Sequence[int], arrays: Sequence[jax.Array], params: dict[str, object]
    ) -> Callable[..., list[jax.Array]]:
        """Returns the twin as a function of only the arrays at these places."""

        def twin(*some: jax.Array) -> list[jax.Array]:
            return _call_flat(self.twin, *_with_entries(arrays, places, some), **params)

        return twin


class LinearKernel(Kernel[P, jax.Array]):
    """A kernel that is linear in each of its float arrays, and whose derivative is kernels too.

    `transpose(cotangent, *args)` gives the cotangent of the one argument for which
    `ad.is_undefined_primal` holds. `over_tables(*args)` is the `vmap` over a stack of tables, given
    all the arguments with that axis in front.
    """

    def __init__(
        self,
        name: str,
        twin: Callable[P, jax.Array],
        native: Callable[P, jax.Array],
        shapes: Callable[..., Tree],
        transpose: Callable[..., jax.Array],
        over_tables: Callable[..., jax.Array],
        *,
        looks_up: bool = False,
    ) -> None:
        super().__init__(name, twin, native, shapes, looks_up=looks_up)
        self._transposed = transpose
        self._over_tables = over_tables

    def _batch(
        self, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[list[jax.Array], list[int]]:
        if axes[0] != 0:
            return super()._batch(arrays, axes, **params)
        stack, *others = arrays
        in_front = jax.vmap(lambda *x: x, tuple(axes[1:]), axis_size=stack.shape[0])(*others)
        return _call_flat(self._over_tables, stack, *in_front, **params), [0]

    def _jvp(
        self, arrays: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: object
    ) -> tuple[list[jax.Array], list[object]]:
        results = self._primitive.bind(*arrays, **params)
        terms = []
        for place in _moving(tangents):
            operands = _with_entries(arrays, [place], [tangents[place]])
            terms += self._primitive.bind(*operands, **params)
        if not terms:
            return results, [ad.Zero(jax.typeof(results[0]).to_tangent_aval())]
        return results, [sum(terms[1:], terms[0])]

    def _transpose(
        self, cotangents: Sequence[jax.Array], *arrays: jax.Array, **params: object
    ) -> list[jax.Array | None]:
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(arrays)
        transpose = functools.partial(self._transposed, cotangents[0])
        (found,) = _call_flat(transpose, *arrays, **params)
        return [found if ad.is_undefined_primal(x) else None for x in arrays]


def in_use(tables: Sequence[jax.Array] = ()) -> str:
    """Says whether steps on these tables use the kernels on JAX's default device, or why not."""
    if jax.default_backend() != "cpu" or not meshes.mesh_of(*tables).empty:
        reason = "The native kernels are for one CPU device, with no mesh."
    elif not all(table.dtype.name in _NATIVE_DTYPES for table in tables):
        reason = "The native kernels are for float32, float16 and bfloat16."
    else:
        reason = library.why_unavailable()
    return (
        f"Sparse steps use plain JAX. {reason}"
        if reason
        else "Sparse steps use the native kernels."
    )


def _call_flat(fn: Callable[..., Tree], *arrays: object, **params: object) -> list[jax.Array]:
    """Calls `fn` with the operands and the parameters of a kernel's primitive."""
    structure = cast(Structure, params.pop("structure"))
    arguments = cast(tuple[Tree, ...], structure.unflatten(arrays))
    return jax.tree.leaves(fn(*arguments, **params))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_jitted(
    primitive: Primitive, params: tuple[tuple[str, object], ...], *arrays: jax.Array
) -> list[jax.Array]:
    return primitive.bind(*arrays, **dict(params))


def _is_for_one_cpu(module: mlir.ModuleContext) -> bool:
    """Whether a program will run in this process, on one CPU device."""
    # JAX does not document these two names. If they go, the twin is always right.
    devices = getattr(module.axis_context, "num_devices", None)
    exported = getattr(module.lowering_parameters, "for_export", True)
    return tuple(module.platforms) == ("cpu",) and devices == 1 and not exported


def _is_stored(value: mlir.ir.Value) -> bool:
    """Whether an array is an argument, or is in memory for another reason."""
    source = value.owner
    if isinstance(source, mlir.ir.Block):
        return True
    name = source.operation.name.removeprefix("stablehlo.")
    if name == "reshape":
        return _is_stored(source.operation.operands[0])
    return name in _STORING


def _moving(tangents: Sequence[jax.Array]) -> list[int]:
    """Returns the places of the tangents that may differ from zero."""
    tangents = [_symbolic_if_float0(x) for x in tangents]
    return [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]


def _symbolic_if_float0(tangent: jax.Array) -> jax.Array:
    """JAX's rules expect the tangent of an integer to be an `ad.Zero`."""
    if getattr(tangent, "dtype", None) == jax.dtypes.float0:
        return cast(jax.Array, ad.Zero(jax.core.ShapedArray(np.shape(tangent), jax.dtypes.float0)))
    return tangent


def _with_entries(old: Sequence[T], places: Sequence[int], new: Sequence[T]) -> list[T]:
    entries = list(old)
    for place, entry in zip(places, new, strict=True):
        entries[place] = entry
    return entries

"""Running a plan: the whole equations as they are, and each scan with what has moved into it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from optaxx._backends import meshes, scheduling
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, values_of
from optaxx._groups.stack import layer_of
from optaxx._state.host_memory import on_device
from optaxx._steps.backward.layered import Layered, is_small
from optaxx._steps.backward.one_layer import OneLayer, Values
from optaxx._steps.backward.planning import Pass, Plan
from optaxx._steps.backward.program import Program, type_of


def run(program: Program, plan: Plan, hosted: Mapping[Var, jax.Array]) -> list[jax.Array]:
    """Returns the program's results. `hosted` has those of its arguments that are on the host."""
    whole = dict(program.inputs)
    replaced: Values = {}
    last_results: dict[JaxprEqn, list[jax.Array]] = {}
    readers = {eqn for task in plan.order if isinstance(task, Pass) for eqn in task.after}

    for task in plan.order:
        if not isinstance(task, Pass) and not _scans_a_derived_stack(task, plan.layered):
            interpreter.run_in(whole, task)
            if task in readers and task.primitive.name != "scan":
                whole.update({var: _stored(whole[var]) for var in task.outvars})
            last_results[task] = [whole[var] for var in task.outvars]
            continue
        one_pass = task if isinstance(task, Pass) else Pass(task)
        # XLA writes a stack in place only if it can see that every read of the old one comes first.
        reads = [_evidence(last_results[eqn], eqn) for eqn in one_pass.after]
        never = scheduling.never_after([x for own in reads for x in own])
        results, written = _Loop(one_pass, plan.layered, whole, hosted).run(never)
        for var, value in results.items():
            whole.setdefault(var, value)
        replaced |= written
        carried = [x for old, x in written.items() if old not in hosted]
        last_results[one_pass.scan] = [*results.values(), *carried]

    out = []
    for place, var in enumerate(program.jaxpr.outvars):
        old = program.old[place] if place < len(program.successors) else None
        if old in replaced:
            out.append(replaced[old])
        else:
            out.append(interpreter.read(whole, var))
    return out


def _scans_a_derived_stack(eqn: JaxprEqn, layered: Layered) -> bool:
    """Such a scan is rebuilt too, so that no cast of a whole stack is stored for it."""
    is_a_scan = eqn.primitive.name == "scan"
    return is_a_scan and any(_is_derived(x, layered) for x in interpreter.scanned_operands(eqn))


def _is_derived(var: Var, layered: Layered) -> bool:
    return var in layered.derived and not is_small(var)


def _stored(read: jax.Array) -> jax.Array:
    """XLA would cut a slice out again for each use, and some of those would not be waited for."""
    if not read.ndim or not jnp.issubdtype(read.dtype, jnp.floating):
        return read
    return scheduling.after(scheduling.never_after([read]), read, stored=True)


def _evidence(results: list[jax.Array], eqn: JaxprEqn) -> list[jax.Array]:
    """Returns what to wait for. A loop has ended once any of its results is known."""
    numbers = [x for x in results if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]
    # Inside `shard_map`, the number of the layer must not come to vary between the devices.
    numbers = [x for x in numbers if not meshes.varying(x)]
    return sorted(numbers, key=jnp.size)[:1] if eqn.primitive.name == "scan" else numbers


class _Inputs(NamedTuple):
    """What a round gets one slice of."""

    layer: jax.Array
    residuals: list[jax.Array]  # What the model's own scan runs over, but for the derived stacks.
    hosted: list[jax.Array]


class _Outputs(NamedTuple):
    """What a round gives one slice of."""

    own: list[jax.Array]  # The results of the model's scan that are not layered.
    stacked: list[jax.Array]
    hosted: list[jax.Array]


_Carry = tuple[list[jax.Array], list[jax.Array]]  # The model's, and the stacks that are written.


class _Loop:
    """One pass. It carries the stacks that it writes, but XLA cannot carry those on the host."""

    def __init__(
        self, task: Pass, layered: Layered, whole: Values, hosted: Mapping[Var, jax.Array]
    ) -> None:
        self._task = task
        self._layered = layered
        self._whole = whole
        self._hosted = {old: hosted[old] for old in task.written if old in hosted}
        self._carried = [old for old in task.written if old not in hosted]

        eqn = task.scan
        self._scanned = interpreter.scanned_operands(eqn)
        self._residuals = [x for x in self._scanned if not self._is_sliced_here(x)]
        unscanned = eqn.invars[: len(eqn.invars) - len(self._scanned)]
        self._scan = interpreter.Scan(eqn, [Node(interpreter.read(whole, x)) for x in unscanned])
        self._own = [x for x in interpreter.stacked_results(eqn) if x not in layered.scan_of]

    def run(self, never: jax.Array) -> tuple[Values, Values]:
        """Returns the values that are now known whole, and the new stacks by what they replace."""
        options = dict(self._scan.options)
        if self._task.written:
            options["unroll"] = 1  # XLA would copy the stacks between the rounds of one iteration.
        layers = scheduling.after(never, jnp.arange(options["length"], dtype=jnp.int32))
        start = values_of(self._scan.first_carry), [self._whole[x] for x in self._carried]
        inputs = _Inputs(
            layers, [self._whole[x] for x in self._residuals], [*self._hosted.values()]
        )
        with interpreter.as_at(self._task.scan):
            (carry, stacks), out = jax.lax.scan(self._round, start, inputs, **options)

        results = dict(zip(self._task.scan.outvars, carry, strict=False))
        results.update(zip(self._own, out.own, strict=True))
        results.update(zip(self._task.stacked, out.stacked, strict=True))
        written = zip([*self._carried, *self._hosted], [*stacks, *out.hosted], strict=True)
        return results, dict(written)

    def _is_sliced_here(self, var: Var) -> bool:
        return var in self._task.written or _is_derived(var, self._layered)

    def _round(self, carry: _Carry, inputs: _Inputs) -> tuple[_Carry, _Outputs]:
        model_carry, stacks = carry
        layer = inputs.layer
        # What is being written is read from the carry, or XLA would have to keep the old stack.
        old = [*layer_of(stacks, layer), *on_device(inputs.hosted)]

        slices = dict(zip(self._residuals, inputs.residuals, strict=True))
        before = self._one_layer(layer, old, {})
        nodes = [Node(slices[x] if x in slices else before.get(x)) for x in self._scanned]
        out = values_of(self._scan.round([*map(Node, model_carry)], nodes, interpreter.plainly))
        results = dict(zip(self._task.scan.outvars, out, strict=True))
        gradients = {var: x for var, x in results.items() if var in self._layered.scan_of}

        new, stacked = self._step(layer, old, gradients)
        pairs = zip(stacks, new, strict=False)
        stacks = [jax.lax.dynamic_update_index_in_dim(stack, x, layer, 0) for stack, x in pairs]
        hosted = [jax.device_put(x, jax.memory.Space.Host) for x in new[len(stacks) :]]
        own = [results[var] for var in self._own]
        return (out[: len(model_carry)], stacks), _Outputs(own, stacked, hosted)

    def _step(
        self, layer: jax.Array, old: list[jax.Array], gradients: Values
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns one layer of each new stack, and of each value that is needed whole."""
        new_vars = [self._task.written[x] for x in (*self._carried, *self._hosted)]

        # A gradient is measured before the step, so that the two need not have scratch at once.
        before = self._one_layer(layer, old, gradients)
        early = [var for var in self._task.stacked if var not in self._layered.from_rules]
        known = gradients | {var: before.get(var) for var in early}

        def step(old: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            values = self._one_layer(layer, old, known)
            values.expect([*new_vars, *self._task.stacked])
            new = [_typed_like(values.get(var), x) for var, x in zip(new_vars, old, strict=True)]
            return new, [values.get(var) for var in self._task.stacked]

        def no_step(old: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            return old, [_zeros_for_one_layer(var) for var in self._task.stacked]

        # The `cond` makes XLA finish reading the layer before it writes any of it. Otherwise a CPU
        # copies all the state in every round.
        return jax.lax.cond(layer >= 0, step, no_step, old) if old else step(old)

    def _one_layer(self, layer: jax.Array, old: list[jax.Array], gradients: Values) -> OneLayer:
        given = dict(zip([*self._carried, *self._hosted], old, strict=True)) | gradients
        return OneLayer(self._layered, self._task.scan, self._whole, layer, given)


def _zeros_for_one_layer(var: Var) -> jax.Array:
    return jnp.zeros(type_of(var).shape[1:], type_of(var).dtype)


def _typed_like(x: jax.Array, old: jax.Array) -> jax.Array:
    return meshes.reshard(x, meshes.spec_of(old), meshes.mesh_of(old))

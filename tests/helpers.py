"""Small trees, and running a transformation over a list of gradients."""

import contextlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx import IndexedSlices

ROOT = Path(__file__).parent.parent
SHAPES = {"bias": (4,), "kernel": (8, 4), "table": (16, 4)}


def tree(seed=0, dtype=np.float32, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {k: jnp.asarray(rng.normal(size=s).astype(dtype)) for k, s in shapes.items()}


def gradients(n, dtype=np.float32):
    return [tree(seed + 1, dtype) for seed in range(n)]


def sparse_gradients(n, axis=0):
    """Gradients whose table is sparse, with repeated and out-of-range ids."""
    rng, shape = np.random.default_rng(0), SHAPES["table"]
    out = gradients(n)
    for g in out:
        ids = rng.integers(-1, shape[axis] + 1, 6)
        ids[0] = ids[1]
        values = np.moveaxis(rng.normal(size=(6, shape[1 - axis])), 0, axis)
        g["table"] = IndexedSlices(ids, values.astype(np.float32), shape, axis)
    return out


def is_sparse(x):
    return isinstance(x, IndexedSlices)


_to_dense = jax.jit(IndexedSlices.to_dense)  # One compilation, where eagerly it takes dozens.


def densify(grads):
    return jax.tree.map(lambda g: _to_dense(g) if is_sparse(g) else g, grads, is_leaf=is_sparse)


def every_row(grads):
    """The same gradients, with the table's as slices."""
    table = grads["table"]
    return grads | {"table": IndexedSlices(np.arange(len(table)), table, table.shape)}


def stack(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def history(tx, params, grads, state=None):
    """The parameters and state after each step, jitted."""
    state = tx.init(params) if state is None else state
    step, out = jax.jit(stepper(tx)), []
    for g in grads:
        params, state = step(params, state, g)
        out.append((params, state))
    return out


def run(tx, params, grads, state=None):
    return history(tx, params, grads, state)[-1]


def scan(tx, params, grads, **extra):
    """One step for each entry along the first axis of `grads` and of each keyword."""

    def step(carry, x):
        updates, state = tx.update(x[0], carry[1], carry[0], **x[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), (grads, extra))[0]


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    def check(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False)

    jax.tree.map(check, actual, expected)


def compiled(fn, *args, donate=(0, 1)):
    options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    return jax.jit(fn, donate_argnums=donate).lower(*args).compile(options)


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that is compiled, or fetched from the cache on disk."""
    seen = []

    def listen(event, *_, **details):
        if "backend_compile" in event:
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def need_bfloat16_rows_in_place(request):
    """Before JAX 0.11.2, XLA converts a whole bfloat16 table to write one row of it."""
    if jax.__version_info__ < (0, 11, 2):
        request.getfixturevalue("native_kernels")


def recording(name):
    return json.loads((ROOT / "tests/recordings" / f"{name}.json").read_text())


def cases(name):
    return {case["name"]: case for case in recording(name)["cases"]}


def arrays(recorded, dtype):
    return {k: jnp.asarray(np.array(v, float), dtype) for k, v in recorded.items()}


def assert_state(actual, recorded, tolerance):
    """A recording's state tolerance is relative to each tensor's largest magnitude."""
    for name, expected in recorded.items():
        assert_close(actual[name], np.array(expected), 0, tolerance * np.abs(expected).max())


def replay(tx, case, dtype, grads=None, state=None):
    """Checks the parameters after every recorded step; returns the last state."""
    grads = grads or [arrays(step["grads"], dtype) for step in case["steps"]]
    steps = history(tx, arrays(case["params"], dtype), grads, state)
    for (params, _), step in zip(steps, case["steps"], strict=True):
        expected = {k: np.array(v) for k, v in step["params"].items()}
        assert_close(params, expected, 0, case["tolerance"][dtype]["params"])
    return steps[-1][1]

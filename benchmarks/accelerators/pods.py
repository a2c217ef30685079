"""A table that is split by row over many TPU chips, with a batch that is split too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

import optaxx
from benchmarks import harness
from benchmarks.accelerators import counts

ROWS_A_CHIP, WIDTH, IDS_A_CHIP = 3_906_250, 128, 8192  # On 256 chips, a billion rows.
LOCAL_BATCH = IDS_A_CHIP * WIDTH * 4
TOPOLOGIES = {16: "v5e:4x4", 256: "v5e:16x16"}
_LAZY = optaxx.lazy(optaxx.adam())
CHAINS = {
    "Row-wise Adagrad": optaxx.adagrad(0.01, row_wise=True),
    "Lazy Adam": _LAZY,
    "Lazy Adam, clip and overflow check": optaxx.skip_nonfinite(
        optax.chain(optaxx.clip_by_global_norm(1.0), _LAZY)
    ),
}


def compile_step(tx: optax.GradientTransformation, chips: int) -> jax.stages.Compiled:
    """A whole train step: lookup, backward pass, update and apply."""
    devices = topologies.get_topology_desc(TOPOLOGIES[chips], "tpu").devices
    mesh = Mesh(np.array(devices), "chips", axis_types=(AxisType.Explicit,))

    def shape(dims: tuple[int, ...], dtype: str, spec: jax.P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, dtype, sharding=jax.NamedSharding(mesh, spec))

    def step(params: dict, state: optax.OptState, ids: jax.Array) -> tuple:
        def loss(params: dict) -> jax.Array:
            return jnp.tanh(optaxx.embedding_bag(params["table"], ids) @ params["head"]).sum()

        grads = optaxx.sparse_value_and_grad(loss, "table")(params)[1]
        return harness.stepper(tx)(params, state, grads)

    rows = chips * ROWS_A_CHIP
    params = {
        "table": shape((rows, WIDTH), "float32", jax.P("chips")),
        "head": shape((WIDTH, 8), "float32", jax.P()),
    }
    ids = shape((chips * IDS_A_CHIP, 1), "int32", jax.P("chips"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.tree.map(
            lambda x: shape(x.shape, x.dtype, jax.P("chips") if rows in x.shape else jax.P()),
            jax.eval_shape(tx.init, params),
        )
        return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, ids).compile()


def largest_temporary(program: jax.stages.Compiled) -> int:
    """In bytes. Scratch leaves out the arrays that fit in a chip's fast memory."""
    arrays = (x for kernel in counts.kernels(program) for x in kernel.results)
    return max(x.nbytes for x in arrays if ROWS_A_CHIP not in x.shape)


def report() -> str:
    """The memory on each chip, as a Markdown table."""
    lines = [
        "| On each chip | Chips | Weights and state, GB | Scratch, MB | Largest temporary, MB |",
        "|---|--:|--:|--:|--:|",
    ]
    for (name, tx), chips in itertools.product(CHAINS.items(), TOPOLOGIES):
        program = compile_step(tx, chips)
        memory = program.memory_analysis()
        lines.append(
            f"| {name} | {chips} | {memory.argument_size_in_bytes / 1e9:.2f} "
            f"| {memory.temp_size_in_bytes / 1e6:.1f} | {largest_temporary(program) / 1e6:.1f} |"
        )
    return "\n".join(lines)

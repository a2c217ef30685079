"""An `init` outside `jit` needs little more memory than the state that it returns."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SCRIPT = """
import re, jax, jax.numpy as jnp, optax, optaxx as ox

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def model(rows):
    return {{name: jnp.full((8, rows, 1024), 0.5, jnp.bfloat16) for name in "abcdefgh"}}

INT8 = ox.adamw(1e-5, state_dtype=jnp.int8)
tx = {}
tx.init(model(8))  # The compiler takes its own memory.
params = jax.block_until_ready(model(1024))
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
state = jax.block_until_ready(tx.init(params))
size = sum(x.nbytes for x in jax.tree.leaves(state))
print((resident("VmHWM") - before - size) / optax.tree.size(params))
"""


@pytest.mark.parametrize(
    "tx",
    [
        "ox.stochastic_rounding(INT8)",
        "ox.master_weights(INT8, bits=24)",
        "ox.compact_state(optax.adam(1e-3))",
        "ox.skip_nonfinite(optax.adam(1e-3))",
        "ox.per_layer(ox.stochastic_rounding(INT8), True)",
        "ox.prune(INT8, 50)",
    ],
)
def test_init_holds_less_than_a_byte_a_weight_beside_its_state(tx):
    assert float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(tx)])) < 1

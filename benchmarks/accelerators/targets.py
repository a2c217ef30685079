"""The two devices, as descriptions that a compiler can work from."""

import functools
import importlib.util
from collections.abc import Callable

import jax
from jax.core import ShapedArray
from jax.experimental import topologies
from jax.sharding import make_single_device_sharding

import optaxx

GPU, TPU = "H100", "TPU v5e"
HAS_TPU = importlib.util.find_spec("libtpu") is not None
TARGETS = (GPU, TPU) if HAS_TPU else (GPU,)

# The counts are of XLA's optimised program. Tuning its machine code would only take time.
_NO_TUNED_CODE = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}

# An H100 SXM with 80 GB, in the text form of XLA's GpuTargetConfigProto.
_H100 = """
device_description_str: "NVIDIA H100 80GB HBM3"
platform_name: "CUDA"
runtime_version { major: 13 minor: 0 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
}
"""


@functools.cache
def devices(target: str) -> list:
    """One H100, or the four chips of the smallest slice of TPUs."""
    if target == TPU:
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    gpu = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    return gpu.devices


def compile_step(
    target: str,
    step: Callable,
    params: object,
    state: object,
    batch: object,
    tables: str = "",
    *,
    on_host: bool = False,
) -> jax.stages.Compiled:
    """Compiles `step(params, state, batch)`, donated. `tables` is a mask for `table_layouts`.

    With `on_host`, the state is in host memory.
    """
    device = make_single_device_sharding(devices(target)[0])
    carry, batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), ((params, state), batch)
    )
    layouts = optaxx.table_layouts(carry, tables) if tables else (None, None)
    if on_host:
        # Only an abstract value can say which memory it is in.
        space = jax.memory.Space.Host
        state = jax.tree.map(lambda x: ShapedArray(x.shape, x.dtype, memory_space=space), state)
        carry, layouts = (carry[0], state), (device, device.with_memory_kind("pinned_host"))
    step = jax.jit(
        step, donate_argnums=(0, 1), in_shardings=(*layouts, None), out_shardings=layouts
    )
    return step.lower(*carry, batch).compile(_NO_TUNED_CODE if target == GPU else None)

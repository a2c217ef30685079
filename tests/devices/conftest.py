"""`make test` runs this folder apart, with eight CPU devices."""

import jax
import pytest
from jax.sharding import AxisType


@pytest.fixture(autouse=True)
def _eight_devices():
    if jax.device_count() != 8:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=8")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4, 2), ("data", "model"), (request.param,) * 2)

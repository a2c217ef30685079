import jax
import numpy as np
import pytest

from optaxx._tables.gather_scatter import PADDING
from optaxx._tables.unique_ids import by_hashing, numbered

pytestmark = pytest.mark.core


@pytest.mark.parametrize("size", [1, 200, 300, 10_000, 10**6, 2**31 - 1])
@pytest.mark.parametrize("stride", [1, 2**10, 2**20], ids="stride{}".format)
def test_equals_numpys_unique(size, stride):
    rng = np.random.default_rng(0)
    real = rng.random(500) > 0.1
    ids = np.where(real, (size - 1 - rng.integers(400, size=500) * stride) % size, PADDING)
    distinct, place = jax.device_get(jax.jit(by_hashing, static_argnums=1)(ids, size))
    assert sorted(distinct[distinct != PADDING]) == np.unique(ids[real]).tolist()
    assert (distinct[place[real]] == ids[real]).all()
    assert (place[~real] >= len(distinct)).all()


@pytest.mark.parametrize(("length", "share"), [(1, 1), (31, 0), (32, 1), (1001, 0.3)])
def test_each_flag_gets_a_number_of_its_own(length, share):
    flags = np.random.default_rng(0).random(length) < share
    numbers, count = jax.device_get(jax.jit(numbered)(flags))
    assert sorted(numbers[flags]) == list(range(count))
    assert (numbers[~flags] == PADDING).all()

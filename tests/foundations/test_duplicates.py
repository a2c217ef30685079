import jax
import numpy as np
import pytest

from optaxx._foundations.duplicates import by_hashing

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "sizes", [(1,), (300,), (10**9,), (2**31 - 1,), (5, 10**6, 70), (2**30, 2**30, 9)], ids=str
)
@pytest.mark.parametrize("stride", [1, 2**10, 2**20], ids="stride{}".format)
def test_equals_numpys_unique(sizes, stride):
    rng = np.random.default_rng(0)
    ids = [rng.integers(400, size=500 - 100 * k) * stride % size for k, size in enumerate(sizes)]
    ids = [np.where(rng.random(len(x)) < 0.1, n, x) for x, n in zip(ids, sizes, strict=True)]
    found = jax.device_get(jax.jit(lambda ids: by_hashing(ids, sizes))(ids))
    for x, size, (distinct, place) in zip(ids, sizes, found, strict=True):
        real, expected = x < size, np.unique(x[x < size])
        assert sorted(distinct[: len(expected)]) == expected.tolist()
        assert (distinct[len(expected) :] == size).all()
        assert (distinct[place[real]] == x[real]).all()
        assert (place[~real] >= len(distinct)).all()

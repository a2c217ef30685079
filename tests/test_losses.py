import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optaxx import losses
from tests import helpers as h

CASES = h.recording("pytorch_translate")["sequence_losses"]


@pytest.mark.parametrize("name", losses.__all__)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_values_and_gradients_shifted_reordered_and_padded(case, name, x64):
    def disturb(x, padding):
        return np.pad(np.array(x)[:, ::-1], ((0, 1), (1, 0)), constant_values=padding)

    loss, recorded = getattr(losses, name), case[name]
    nll, bleu = disturb(case["nll"], np.inf) + 5000, disturb(case["bleu"], np.nan)
    h.assert_close(loss(nll, bleu), np.array([*recorded["per_sentence"], 0]), 1e-11, 1e-12)
    grad = jax.grad(lambda nll: loss(nll, bleu).sum())(nll)
    h.assert_close(grad, disturb(recorded["grad_wrt_nll"], 0), 1e-11, 1e-12)


def test_ties_go_to_the_first_and_half_precision_is_widened():
    nll = jnp.array([[3001, 3000]], jnp.float16) - jnp.array([[0, 2]], jnp.float16)
    h.assert_close(losses.sequence_nll(nll, [[7, 7]]), np.logaddexp(0, 2))


@pytest.mark.parametrize("name", losses.__all__)
def test_a_nan_shows_and_a_wrong_shape_raises(name):
    assert np.isnan(getattr(losses, name)([[1.0, np.nan]], [[9.0, 1.0]]))
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(3,\)"):
        getattr(losses, name)(np.ones((2, 3)), np.ones(3))

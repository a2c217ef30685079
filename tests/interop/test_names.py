"""Other frameworks' names and steps, without the frameworks."""

import subprocess
import sys

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests import models

W = {"w": jnp.ones((2, 3))}
ADAM = ox.adam().init(W)


def at_step(n, tx=None):
    return optax.tree.set((tx or ox.adam()).init(W), count=jnp.int32(n))


def test_paddles_recorded_powers_give_the_step():
    case = h.cases("paddle_sgd_adam_lamb")["adam_defaults"]
    saved = {f"{k}_{slot}_0": x for slot, xs in case["final_state"].items() for k, x in xs.items()}
    params = h.arrays(case["params"], "float32")
    state = import_state(saved, ox.adam().init(params), params, "paddle")
    assert ox.metrics(state)["step"] == len(case["steps"])
    popart = export_state(state, params, "popart")
    assert popart["Step___w"] == 8
    h.assert_close(popart["Accl2___b"], np.array(saved["b_moment2_0"]))


def test_an_underflowed_power_gives_way_to_the_other_or_to_the_user():
    for n in (0, 900, 50_000):
        saved = export_state(at_step(n), W, "paddle")
        assert ox.metrics(import_state(saved, ADAM, W, "paddle"))["step"] == n
    adamax = at_step(2000, ox.adamax())
    saved = export_state(adamax, W, "paddle")
    with pytest.raises(ValueError, match="underflowed"):
        import_state(saved, adamax, W, "paddle")
    assert ox.metrics(import_state(saved, adamax, W, "paddle", step=1999))["step"] == 1999


def test_steps_that_disagree_or_are_absent():
    params = h.tree()
    state = ox.adam().init(params)
    saved = {**export_state(state, params, "torch"), "bias.step": 3}
    with pytest.raises(ValueError, match=r"disagree: 3 in 'bias.step', 0 in"):
        import_state(saved, state, params, "torch")
    assert ox.metrics(import_state(saved, state, params, "torch", step=3))["step"] == 3
    state = ox.sgd(0.1, 0.9).init(params)
    with pytest.raises(ValueError, match=r"no step count.*Pass step="):
        import_state(export_state(state, params, "torch"), state, params, "torch")


def test_paddles_powers_show_other_betas():
    saved = export_state(at_step(9, ox.adam(b2=0.95)), W, "paddle")
    with pytest.raises(ValueError, match=r"not our betas' at step 9.*b2="):
        import_state(saved, ADAM, W, "paddle", step=9)


def test_state_that_a_convention_cannot_hold_is_named():
    params, groups = h.tree(0, jnp.float16), [{"mask": "bias", "other": True}]
    rule = ox.param_groups(lambda other=False: optax.rmsprop(0.1) if other else ox.adam(), groups)
    state = ox.dynamic_loss_scale(ox.master_weights(ox.lookahead(rule))).init(params)
    lost = "loss scale.*master weights.*slow weights.*ScaleByRms"
    with pytest.raises(ValueError, match=f"{lost}.*strict=False"):
        export_state(state, params, "torch")
    with pytest.warns(UserWarning, match=lost):
        saved = export_state(state, params, "torch", strict=False)
    with pytest.raises(ValueError, match="cannot fill ScaleByRmsState"):
        import_state(saved, state, params, "torch")


def test_an_import_sets_every_step_count():
    falling = optax.linear_schedule(1, 0, 100)
    tx = optax.chain(optax.adamw(falling, weight_decay=falling), ox.add_decay(falling))
    state = h.run(tx, W, [W] * 5)[1]
    restored = import_state(export_state(state, W, "torch"), tx.init(W), W, "torch")
    chex.assert_trees_all_equal(restored, state)


def test_everything_that_does_not_fit_is_in_one_error():
    saved = {"Accl1___w": np.ones((3, 2)), "Step___w": 1, "Accl1___x": 0}
    with pytest.raises(ValueError, match="do not fit") as error:
        import_state(saved, ADAM, W, "popart")
    assert str(error.value).splitlines()[1:] == [
        "  missing: Accl2___w",
        "  surplus: Accl1___x",
        "  misshapen: Accl1___w is float64[3, 2], not float[2, 3] (see transpose)",
        "No parameter fits. Check names= and the rule.",
    ]


@pytest.mark.parametrize("convention", ["optaxx", "torch", "paddle", "popart"])
def test_strict_false_is_advised_only_if_something_fits_and_raises_otherwise(convention):
    saved = export_state(at_step(3), W, convention)
    grown, renamed = W | {"b": jnp.ones(2)}, {"v": W["w"]}
    with pytest.raises(ValueError, match="strict=False"):
        import_state(saved, ox.adam().init(grown), grown, convention)
    for strict in True, False:
        with pytest.raises(ValueError, match="fit") as error:
            import_state(saved, ox.adam().init(renamed), renamed, convention, strict=strict)
        assert "strict" not in str(error.value)


@pytest.mark.parametrize("make", models.MODELS)
@pytest.mark.parametrize("convention", ["torch", "paddle", "popart", "optaxx"])
def test_round_trips_on_every_kind_of_model(make, convention):
    model, tx = make(), ox.adamax()
    _, state = h.run(tx, model.params, [model.params] * 2)
    saved = export_state(state, model.params, convention)
    assert any(model.kernel in key for key in saved)
    chex.assert_trees_all_equal(
        import_state(saved, tx.init(model.params), model.params, convention), state
    )


COMPLEX = {"w": jnp.ones(1, jnp.complex64)}
UNNAMED = {"state": {}, "param_groups": [{"params": [0]}]}
ROW = {"w": ox.IndexedSlices([0], np.ones((1, 3)), (2, 3))}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: export_state(ADAM, W, "keras"), "convention must be one of"),
        (lambda: export_state(ADAM, W, "optaxx", transpose="w"), "takes no 'transpose'"),
        (lambda: export_state(ADAM, W, "torch", names={"a": "x"}), "names has 'x'"),
        (lambda: export_state(ADAM, W, "torch", names={"a": "w", "b": "w"}), "pair each"),
        (lambda: export_state(optax.adam(0.1).init(W), W, "paddle"), "pass betas"),
        (lambda: export_state(ox.radam().init(W), W, "popart"), "popart has no radam"),
        (lambda: export_state(optax.rmsprop(0.1).init(W), W, "torch"), "no state of"),
        (lambda: export_state(ox.adam().init(COMPLEX), COMPLEX, "torch"), "'w' is complex"),
        (lambda: export_state(ADAM, W, "torch", names=str.upper), "pass like= or weights="),
        (lambda: export_state(ADAM, W, "paddle", learning_rate=0.1), "needs a like"),
        (lambda: export_state((ADAM, ADAM), W, "torch"), "Two rules"),
        (
            lambda: export_state(h.run(ox.deferred_momentum(0.1), W, [ROW])[1], W, "torch"),
            "catch_up",
        ),
        (
            lambda: export_state(h.run(optax.MultiSteps(ox.adam(), 2), W, [W])[1], W, "torch"),
            "mid-acc",
        ),
        (lambda: import_state(UNNAMED, ADAM, W, "torch"), "no parameter names"),
        (lambda: import_state(UNNAMED, ADAM, W, "torch", names=["w", "w"]), "1 parameters"),
        (
            lambda: import_state(
                {**export_state(ADAM, W, "popart"), "Step___w": 0.9}, ADAM, W, "popart"
            ),
            "not a whole number",
        ),
        (
            lambda: import_state(
                export_state(at_step(9), W, "paddle"), ox.adam(b1=0.8).init(W), W, "paddle"
            ),
            "betas|disagree",
        ),
    ],
)
def test_misuse_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_other_framework_is_imported():
    code = "import optaxx, sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "paddle", "flax", "equinox"} & set(loaded.stdout.split())

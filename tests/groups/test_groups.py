import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h
from tests import models


@pytest.mark.parametrize("make", models.MODELS)
def test_each_leaf_trains_as_it_would_alone(make):
    model = make()
    groups = [
        {"mask": r"value\.bias", "frozen": True},
        {"mask": "value", "b1": 0.5, "weight_decay": 0.0},
        {"mask": "embed", "lr_scale": 0.1},
    ]
    rate = optax.linear_schedule(0.1, 0.0, 5)
    tx = ox.param_groups(ox.adam, groups, learning_rate=rate, weight_decay=0.5, mask="embed|norm")
    grad = ox.sparse_value_and_grad(lambda p, ids: jnp.sin(model.apply(p, ids)).sum(), "embed")
    grads = [jax.jit(grad)(model.params, jnp.array(ids))[1] for ids in ([1, 2], [3, 3], [0, 1])]
    end, state = h.run(tx, model.params, grads)
    alone = {
        "value.bias": optax.set_to_zero(),
        model.kernel: optax.adam(rate, b1=0.5),
        model.table: optax.adamw(lambda n: 0.1 * rate(n), weight_decay=0.5),
    }
    for name, optimizer in alone.items():
        own = [named(h.densify(g))[name] for g in grads]
        with jax.enable_x64():  # Optax's float32 bias correction is the less accurate.
            wide = optax.tree.cast((named(model.params)[name], own), float)
            h.assert_close(named(end)[name], h.run(optimizer, *wide)[0])
    assert not jax.tree.leaves(state.inner_states["group0"])
    rates = {key: x for key, x in ox.metrics(state).items() if "learning_rate" in key}
    expected = {"defaults": rate(2), "group1": rate(2), "group2": 0.1 * rate(2)}
    h.assert_close(rates, {f"learning_rate/{label}": x for label, x in expected.items()})


def test_with_stock_optax_inside_an_nnx_optimizer():
    model = models.Nnx()
    before = named(nnx.state(model))
    groups = [{"mask": r"kernel$", "lr_scale": 2}, {"mask": "embed", "frozen": True}]
    tx = ox.param_groups(optax.sgd, groups, learning_rate=1.0, momentum=0.9)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, optax.tree.ones_like(nnx.state(model)))
    for name, x in named(nnx.state(model)).items():
        h.assert_close(before[name] - x, {"value.kernel": 2, "embed.embedding": 0}.get(name, 1))


def test_lr_scale_multiplies_the_factorys_own_default():
    tx, w = ox.param_groups(ox.adam, [{"mask": "a", "lr_scale": 10}]), {"a": 1.0, "b": 1.0}
    h.assert_close(tx.update(w, tx.init(w))[0], {"a": -1e-2, "b": -1e-3})


def test_a_frozen_table_stays_sparse_and_can_be_left_out_of_the_norm():
    frozen = ox.param_groups(ox.sgd, [{"mask": "table", "frozen": True}], learning_rate=1.0)
    tx = optax.chain(ox.clip_by_global_norm(1.0, mask="^(?!table)"), frozen)
    updates, _ = tx.update(h.sparse_gradients(1)[0], tx.init(h.tree()), h.tree())
    assert updates.pop("table").indices.size == 0
    h.assert_close(optax.tree.norm(updates), 1)


@pytest.mark.parametrize(
    ("groups", "defaults", "message"),
    [
        ([{"mask": "bias", "beta1": 0.5}], {}, r"groups\[0\] has the unknown key 'beta1'"),
        ([], {"lr": 0.1}, "defaults has the unknown key 'lr'"),
        ([{"mask": "a"}, {"mask": "bias"}], {}, r"groups\[1\] gets no leaf"),
        ([{"mask": False}], {}, r"groups\[0\] gets no leaf"),
        ([{"mask": "nothing"}], {}, "matches no leaf"),
        ([{"mask": "bias"}], {"mask": "nothing"}, "matches no leaf"),
        ([{"b1": 0.5}], {}, "with a 'mask'"),
        ([{"mask": "bias", "frozen": True, "b1": 0.5}], {}, "'b1' has no effect"),
        ([{"mask": "bias", "lr_scale": -1}], {}, "lr_scale"),
    ],
)
def test_bad_groups_raise(groups, defaults, message):
    with pytest.raises(ValueError, match=message):
        ox.param_groups(ox.adam, groups, **defaults).init(h.tree())

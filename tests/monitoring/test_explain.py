"""`explain` measures every link, names what is wrong, and says nothing of a healthy chain."""

import cProfile
import html.parser
import json
import re
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE

pytestmark = pytest.mark.core
PARAMS, GRADS = h.tree(), h.tree(1)


def explained(tx, grads=GRADS, params=PARAMS, steps=0, **extra):
    state = tx.init(params)
    if steps:
        params, state = h.run(tx, params, h.gradients(steps, params["bias"].dtype), state)
    return ox.explain(tx, grads, state, params, **extra)


def names(report):
    return ["  " * link["depth"] + link["name"] for link in report.links[1:]]


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(h.densify(tree))]).astype(float)


@pytest.mark.parametrize("grads", [GRADS, h.sparse_gradients(1)[0]], ids=["dense", "sparse"])
def test_each_link_has_the_figures_of_running_it_alone(grads):
    links = [ox.clip_by_global_norm(1), ox.scale_by_adamax(), ox.scale_by_learning_rate(0.1)]
    report = explained(optax.chain(*links), grads)
    given = grads
    for link, row in zip(links, report.links[2:], strict=True):
        out, _ = link.update(given, link.init(PARAMS), PARAMS)
        size = np.linalg.norm(flat(out))
        h.assert_close([row["size"], row["factor"]], [size, size / np.linalg.norm(flat(given))])
        assert row["downhill"] == (flat(out) @ flat(grads) < 0)
        given = out
    for row in report.leaves:
        sizes = [np.linalg.norm(flat(x[row["path"]])) for x in (grads, given, PARAMS)]
        h.assert_close([row["gradient"], row["step"], row["weight"]], sizes)
        h.assert_close(row["step_to_weight"], sizes[1] / sizes[2])


def halve():
    def update(updates, state, params=None):
        return optax.tree.scale(0.5, updates), state + 1

    return optax.GradientTransformation(lambda _: jnp.zeros(()), update)


def test_links_are_nested_as_the_chain_is():
    def rule(table=False):
        return ox.lazy(optax.adam(0.1)) if table else optax.chain(halve(), ox.lamb(0.1))

    groups = ox.param_groups(rule, [{"mask": "table", "table": True}])
    tx = ox.dynamic_loss_scale(optax.named_chain(("cut", ox.clip_by_norm(1)), ("rest", groups)))
    assert names(explained(tx, h.sparse_gradients(1)[0])) == [
        "dynamic_loss_scale",
        "  optax.named_chain",
        "    cut: clip_by_norm",
        "    rest: param_groups",
        "      defaults: chain",
        "        halve",
        "        chain",
        "          scale_by_adam",
        "          scale_by_trust_ratio",
        "          scale_by_learning_rate",
        "      group0: lazy",
        "        chain",
        "          optax.scale_by_adam",
        "          optax.scale",
    ]


def test_stock_wrappers_and_a_jitted_update_are_seen_into():
    rules = {"a": optax.scale(-1.0), "b": optax.set_to_zero()}
    parts = optax.partition(rules, {"bias": "b", "kernel": "a", "table": "a"})
    tx = optax.apply_if_finite(optax.MultiSteps(parts, 1), 1)
    report = explained(tx._replace(update=jax.jit(tx.update)), optax.tree.scale(0.01, GRADS))
    assert names(report) == [
        "optax.apply_if_finite",
        "  optax.MultiSteps",
        "    optax.partition",
        "      a: optax.scale",
        "      b: optax.set_to_zero",
    ]
    assert not report.findings


def test_the_links_inside_per_layer_and_lazy_are_those_of_the_whole_leaves():
    rule, grads = ox.sgd(0.1, 0.9), h.sparse_gradients(1)[0]
    whole = explained(rule, grads).links[1:]
    lazily = explained(ox.lazy(rule), grads).links[2:]
    h.assert_close(*([x["size"] for x in links] for links in (lazily, whole)))
    by_layer = explained(ox.per_layer(rule, "kernel|table", rest=optax.scale(-0.1)), grads)
    rates = [
        x for x in by_layer.links if x["name"] in ("scale_by_learning_rate", "rest: optax.scale")
    ]
    assert [x["downhill"] for x in rates] == [True] * 3
    h.assert_close(np.linalg.norm([x["size"] for x in rates]), whole[-1]["size"])
    late = explained(
        optax.chain(ox.scale_by_learning_rate(0.1), ox.lazy(ox.scale_by_momentum(0.9))), grads
    )
    assert late.links[-1]["downhill"]


def test_shares_of_a_gradient_and_its_loss_scale():
    table = ox.IndexedSlices([1, 1, 99], [[0, 0, 3, 0], [0, 0, 1, 0], [1, 1, 1, 1.0]], (16, 4))
    grads = GRADS | {"table": table, "bias": jnp.array([0, 1, jnp.nan, jnp.inf])}
    bias, _, table = explained(ox.dynamic_loss_scale(ox.adam(), init_scale=8), grads).leaves
    assert (bias["zero"], bias["not_finite"]) == (0.25, 0.5)
    assert (table["zero"], table["not_finite"], table["gradient"]) == (0.75, 0, 0.5)


@pytest.mark.parametrize("row", TABLE)
def test_it_says_nothing_of_any_healthy_transformation_and_leaves_no_trace(row):
    entry = TABLE[row]
    tx, grads = entry.make(0.01), h.sparse_gradients(4)
    params, state = h.run(tx, h.tree(0, entry.dtype), grads[:3])
    before = jax.tree.map(jnp.copy, (params, state))
    report = ox.explain(tx, grads[3], state, params)
    assert not report.findings or row == "skip_spikes"  # Its row is set to skip.
    chex.assert_trees_all_equal((params, state), before)
    step = jax.jit(tx.update)(grads[3], state, params)[0]
    h.assert_close(report.links[1]["size"], np.linalg.norm(flat(step)), 0.01)


def test_momentum_that_points_uphill_and_the_start_of_a_warm_up_are_healthy():
    for tx in ox.sgd(0.01, 0.9), optax.adam(0.01), ox.deferred_momentum(0.01):
        params, state = h.run(tx, PARAMS, [GRADS] * 5)
        report = ox.explain(tx, optax.tree.scale(-0.1, GRADS), state, params)
        assert report.links[1]["downhill"] is False and not report.findings
    assert not explained(ox.adam(ox.warmup_schedule(0.1, 9, warmup_steps=3))).findings


NAN = GRADS | {"bias": GRADS["bias"] * jnp.nan}
HALF = optax.tree.cast(PARAMS, jnp.bfloat16)
NO_BIAS = PARAMS | {"bias": jnp.zeros(4)}
SICK = {
    "goes uphill. No link": (optax.scale_by_schedule(lambda _: 0.01), {}),
    "Two links .* optax.scale and optax.scale": (optax.chain(optax.adam(0.1), optax.sgd(1.0)), {}),
    "update of 'bias' goes uphill": (
        optax.masked(optax.sgd(0.01), lambda x: {k: k != "bias" for k in x}),
        {"grads": optax.tree.scale(0.1, GRADS)},
    ),
    "add_decayed_weights comes after": (
        optax.chain(optax.adam(0.1), optax.add_decayed_weights(0.01)),
        {},
    ),
    "cancels it": (optax.chain(optax.sgd(0.1), optax.scale_by_sign(), optax.scale(0.1)), {}),
    "skipped: the gradient of 'bias'.*usual": (ox.dynamic_loss_scale(ox.adam()), {"grads": NAN}),
    "has diverged": (ox.dynamic_loss_scale(ox.adam(), init_scale=1, min_scale=1), {"grads": NAN}),
    "would ruin the weights": (optax.adam(0.1), {"grads": NAN}),
    "are NaN already": (optax.adam(0.1), {"params": NAN}),
    "optax.scale_by_adam gets a finite gradient for 'bias'": (
        optax.adam(0.1, eps=0),
        {"grads": NO_BIAS},
    ),
    "skip_spikes skips.*'kernel'": (
        ox.skip_spikes(ox.adam(), history=5),
        {"grads": GRADS | {"kernel": 1e3 * GRADS["kernel"]}, "steps": 2},
    ),
    "hides the gradient's size": (optax.chain(optax.clip_by_global_norm(0.01), ox.adam()), {}),
    "holds 'bias' nearly still": (ox.lamb(0.01), {"params": NO_BIAS, "steps": 3}),
    "holds 'bias'": (optax.lamb(0.01), {"params": NO_BIAS}),
    "times as large as the weights": (ox.adam(3.0), {}),
    "Has its schedule ended": (ox.adam(optax.linear_schedule(0.1, 0, 2)), {"steps": 2}),
    "'bias' is all zeros": (ox.adam(), {"grads": NO_BIAS}),
    "underflows in float16": (
        ox.adam(),
        {"grads": jax.tree.map(lambda x: (1e-7 * x).astype("float16"), GRADS)},
    ),
    "lost when .* rounded": (optax.adam(1e-4), {"params": HALF}),
}


@pytest.mark.parametrize("sentence", SICK)
def test_a_sick_chain_gets_one_sentence(sentence):
    tx, options = SICK[sentence]
    report = explained(tx, **options)
    (finding,) = report.findings
    assert re.search(sentence, finding)
    assert str(report).endswith(finding.split()[-1])


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (ox.lamb(0.01, adapt_mask="kernel|table"), {"params": NO_BIAS}),
        (ox.adam(1e-4), {"params": HALF}),
        *((optax.noisy_sgd(1e-3, 1e4, key=seed), {}) for seed in range(4)),
        (ox.master_weights(optax.adam(1e-4)), {"params": HALF}),
        (ox.adam(), {"grads": optax.tree.scale(1e-7, GRADS)}),
        (ox.train_only(ox.adam(), "kernel"), {"grads": NAN}),
    ],
)
def test_the_mended_chain_gets_none(tx, options):
    assert not explained(tx, **options).findings


def test_keywords_reach_the_chain():
    tx = ox.accumulate(ox.adam(), 4)
    assert names(explained(tx)) == ["accumulate"]
    assert "    scale_by_adam" in names(explained(tx, flush=True))


def test_nnx_and_equinox():
    model, tx = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), ox.adam()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = nnx.grad(lambda model: model(jnp.ones(3)).sum())(model)
    report = ox.explain(tx, grads, optimizer.opt_state, nnx.state(model))
    assert [leaf["path"] for leaf in report.leaves] == ["bias", "kernel"]
    assert ox.metrics(optimizer)["step"] == 0

    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(model)
    assert len(ox.explain(tx, grads, tx.init(model), model).leaves) == 4


def test_the_figures_are_plain_data_and_a_name_stays_text():
    name = "<script>alert(1)</script> & $x$"
    report = explained(ox.adam(), {name: jnp.zeros(2)}, {name: jnp.ones(2)})
    assert json.loads(json.dumps(report.leaves))[0]["path"] == name
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert "script" not in tags and name in texts and report.findings[0] in texts


def test_a_profiler_is_put_back_even_after_an_error():
    with cProfile.Profile():
        before = sys.getprofile()
        with pytest.raises(ValueError, match="different trees"):
            explained(ox.adam(), {"other": jnp.ones(1)})
        assert sys.getprofile() is before
    explained(ox.adam())
    assert sys.getprofile() is None and not jax.config.jax_disable_jit


def test_it_refuses_to_run_under_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda grads: explained(ox.adam(), grads))(GRADS)


def test_a_profile_of_a_step_names_our_links():
    tx = ox.dynamic_loss_scale(optax.chain(ox.clip_by_global_norm(1), ox.lamb(weight_decay=0.1)))
    text = jax.jit(tx.update).lower(GRADS, tx.init(PARAMS), PARAMS).as_text(debug_info=True)
    for name in "clip_by_global_norm", "scale_by_adam", "add_decay", "scale_by_trust_ratio":
        assert f"dynamic_loss_scale/{name}/" in text

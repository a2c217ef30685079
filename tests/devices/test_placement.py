"""Narrow and row-wise state under Flax's partitioning, and `state_shardings`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import NamedSharding, P

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.jaxprs
NARROW = {
    "int8": ox.adam(0.1, state_dtype=jnp.int8),
    "compact": ox.skip_nonfinite(ox.compact_state(optax.adam(0.1))),
    "row-wise": ox.adagrad(0.1, 0.0, row_wise=True),
}
NAMES = {"kernel": ("data", "model"), "bias": ("model",), "layers": (None, "data", "model")}
SHAPES = {"kernel": (64, 64), "bias": (64,), "layers": (2, 128, 16)}


@pytest.mark.parametrize("name", NARROW)
def test_nnx_optimizer(name, mesh):
    with jax.set_mesh(mesh):
        model = nnx.Dict(
            {k: nnx.Param(jnp.ones(s), out_sharding=NAMES[k]) for k, s in SHAPES.items()}
        )
        optimizer = nnx.Optimizer(model, NARROW[name], wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
    h.assert_close([model[k][...].mean() for k in SHAPES], [0.9] * 3, atol=0.01)
    assert all(x.size < 8 or not x.is_fully_replicated for x in jax.tree.leaves(optimizer))


@pytest.mark.parametrize("name", NARROW)
def test_linens_get_sharding(name, mesh):
    def init():
        params = {k: nn.Partitioned(jnp.ones(s), NAMES[k]) for k, s in SHAPES.items()}
        return params, NARROW[name].init(params)

    shardings = nn.get_sharding(jax.eval_shape(init), mesh)
    with jax.set_mesh(mesh):
        start = jax.jit(init, out_shardings=shardings)()
        end = jax.jit(h.stepper(NARROW[name]), out_shardings=shardings)(*start, start[0])
    assert jax.tree.structure(end) == jax.tree.structure(start)
    h.assert_close([end[0][k].value.mean() for k in SHAPES], [0.9] * 3, atol=0.01)


@pytest.mark.parametrize("name", ["int8", "compact"])
@pytest.mark.parametrize("spec", [P("data"), P("data", "model")], ids=str)
def test_inside_shard_map_the_format_goes_by_the_whole_weight(name, spec):
    mesh, tx, w = jax.make_mesh((4, 2), ("data", "model")), NARROW[name], jnp.ones((128, 64))
    inside = []

    def step(w):
        state = tx.init(w)
        inside.extend(x.dtype for x in jax.tree.leaves(state))
        return h.stepper(tx)(w, state, w)[0]

    with jax.set_mesh(mesh):
        end = jax.jit(jax.shard_map(step, out_specs=spec))(jax.device_put(w, spec))
    assert inside == [x.dtype for x in jax.tree.leaves(tx.init(w))]
    h.assert_close(np.mean(end), 0.9, atol=0.01)


def abstract(mesh, shapes=SHAPES):
    return {
        k: jax.ShapeDtypeStruct(s, "float32", sharding=NamedSharding(mesh, P(*NAMES[k])))
        for k, s in shapes.items()
    }


def test_state_shardings_of_a_model_that_no_memory_holds(mesh):
    params = abstract(mesh, {"kernel": (2**20, 2**21), "layers": (2, 2**20, 2**20)})
    tx = ox.master_weights(ox.compact_state(optax.lion(0.1)))
    found = ox.state_shardings(tx, params)
    assert jax.tree.structure(found) == jax.tree.structure(jax.eval_shape(tx.init, params))
    codes, scales = jax.tree.map(lambda x: x.spec, optax.tree.get(found, "mu"))
    assert codes == {"kernel": P("data", "model"), "layers": P(None, "data", "model")}
    assert scales == {"kernel": P("data"), "layers": P(None, "data")}


def test_state_shardings_follow_the_axes_that_stock_state_has(mesh):
    params = abstract(mesh, {"kernel": (256, 512)})
    factors = ox.state_shardings(optax.adafactor(), params)[0]
    assert [x["kernel"].spec for x in factors[1:]] == [P("data"), P("model"), P(None)]
    history = ox.state_shardings(optax.scale_by_lbfgs(), params).diff_params_memory
    assert history["kernel"].spec == P(None, "data", "model")


def test_state_shardings_on_one_device_and_with_none():
    w = jnp.ones(3)
    assert {*jax.tree.leaves(ox.state_shardings(ox.adam(), w))} == {w.sharding}
    with pytest.raises(ValueError, match="No parameter has a sharding"):
        ox.state_shardings(ox.adam(), jax.ShapeDtypeStruct((3,), "float32"))


@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P("model", "data")], ids=str)
def test_shard_state_gathers_nothing_for_weights_that_are_split(spec, mesh):
    tx = ox.shard_state(ox.compact_state(optax.adam(0.1)), mesh, "data", already_split=True)
    with jax.set_mesh(mesh):
        w = jax.device_put(jnp.ones((256, 256)), spec)
        program = h.compiled(h.stepper(tx), w, tx.init(w), w)
    assert "all-gather" not in program.as_text() and "all-to-all" not in program.as_text()
    assert program.output_shardings[0].is_equivalent_to(w.sharding, 2)


def test_a_factor_of_a_square_weight_is_split_as_its_own_axis_is(mesh):
    factors = ox.state_shardings(optax.adafactor(), abstract(mesh, {"kernel": (128, 128)}))[0]
    assert (factors.v_row["kernel"].spec, factors.v_col["kernel"].spec) == (P("data"), P("model"))


@pytest.mark.parametrize("wrap", [ox.compact_state, ox.master_weights, ox.skip_nonfinite])
def test_state_shardings_sees_shard_state_inside_another_wrapper(wrap, mesh):
    tx = wrap(ox.shard_state(optax.lion(0.1), mesh, "data"))
    with jax.set_mesh(mesh):
        weights = jax.device_put(jnp.ones((128, 64)), P())
        found = optax.tree.get(ox.state_shardings(tx, weights), "mu")
    assert [sharding.spec[0] for sharding in jax.tree.leaves(found)] in (["data"], ["data"] * 2)


@pytest.mark.parametrize("spec", [P(), P("data")], ids=str)
def test_shard_state_updates_alike_whether_or_not_its_init_was_called(spec, mesh):
    is_split = spec != P()
    used, unused = (ox.shard_state(ox.adam(), mesh, "data", already_split=is_split) for _ in "ab")
    with jax.set_mesh(mesh):
        weights = jax.device_put(jnp.ones((8, 4)), spec)
        state = used.init(weights)
        for tx in used, unused:
            program = h.compiled(h.stepper(tx), weights, state, weights)
            assert ("all-gather" in program.as_text()) != is_split
            assert program.output_shardings[0].is_equivalent_to(weights.sharding, 2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_microbatch_mean_sums_unreduced_gradients_and_reduces_them_once(dtype):
    grad = jax.grad(lambda w, x: jnp.sin(x @ w).mean())

    @jax.jit
    def mean(w, batches):
        w = jax.reshard(w, P(reduced={"data"}))
        unreduced = ox.microbatch_mean(lambda x: grad(w, x), batches, [1, 0, 1])
        return jax.reshard(unreduced, P())

    w = jnp.eye(4, dtype=dtype)
    batches = jax.random.normal(jax.random.key(0), (3, 8, 4), dtype).at[1].set(jnp.nan)
    expected = grad(w.astype(float), batches[::2].astype(float))
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        args = jax.device_put((w, batches), (P(), P(None, "data")))
        h.assert_close(mean(*args), expected, atol=float(jnp.finfo(dtype).eps))
        loops, _, entry = mean.lower(*args).compile().as_text().partition("\nENTRY")
    assert (loops.count(" all-reduce("), entry.count(" all-reduce(")) == (0, 1)


@pytest.mark.parametrize("spec", [P("data"), P("model", "data")], ids=str)
def test_a_split_weight_that_shard_state_is_not_told_of_keeps_its_place(spec):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    tx = ox.shard_state(ox.adam(0.1), mesh, "data")
    params = {"kernel": jax.device_put(jnp.ones((8, 4)), NamedSharding(mesh, spec))}
    end, _ = h.run(tx, params, [params])
    h.assert_close(end["kernel"], 0.9)
    assert end["kernel"].sharding.is_equivalent_to(params["kernel"].sharding, 2)

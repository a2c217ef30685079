"""Muon on a mesh: the result of one device, with each matrix computed once."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from optax.contrib import MuonDimensionNumbers as Numbers

import optaxx as ox
from tests import helpers as h

BOTH = ("data", "model")
SHAPES = {"q": (16, 16), "o": (16, 16), "up": (16, 40), "down": (40, 16), "odd": (7, 9)}
SHAPES |= {"bias": (16,), "layers": (3, 16, 8), "experts": (4, 8, 16), "heads": (16, 4, 6)}
NUMBERS = dict.fromkeys(SHAPES, Numbers(-2, -1)) | {"bias": None, "heads": Numbers(0, (1, 2))}
TX = ox.muon(0.1, muon_weight_dimension_numbers=NUMBERS, adaptive=True)
LAYOUTS = {
    "replicated": {},
    "by row": dict.fromkeys(["q", "o", "up", "down", "heads"], P(BOTH)) | {"layers": P(None, BOTH)},
    "tensor parallel": {
        **dict.fromkeys(["q", "up"], P("data", "model")),
        **dict.fromkeys(["o", "down"], P("model", "data")),
        "layers": P(None, "model"),
        "experts": P("data", None, "model"),
        "heads": P("data", None, "model"),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split_state", [False, True])
@pytest.mark.slow
def test_the_result_is_that_of_one_device(layout, split_state, mesh):
    params, *grads = (h.tree(seed, shapes=SHAPES) for seed in range(3))
    expected = h.run(TX, params, grads)
    tx = ox.shard_state(TX, mesh, "data") if split_state else TX
    shardings = {k: NamedSharding(mesh, LAYOUTS[layout].get(k, P())) for k in SHAPES}
    with jax.set_mesh(mesh):
        params, *grads = (jax.device_put(x, shardings) for x in (params, *grads))
        got = h.run(tx, params, grads)
    h.assert_close(got, expected, 1e-4, 2e-4)
    assert not [
        k for k, x in got[0].items() if not x.sharding.is_equivalent_to(shardings[k], x.ndim)
    ]


def test_no_mesh_need_be_in_context(mesh):
    tx, w = ox.muon(0.1), h.tree(0, shapes={"w": (16, 40)})
    split = jax.device_put(w, NamedSharding(mesh, P("data", "model")))
    h.assert_close(h.run(tx, split, [split])[0], h.run(tx, w, [w])[0], 1e-4, 1e-5)


LAYER = [(128, 128)] * 4 + [(128, 512), (512, 128)]


def program(tx, sharding, shapes=LAYER * 8):
    params = [jax.ShapeDtypeStruct(s, "float32", sharding=sharding) for s in shapes]
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s),
        jax.eval_shape(tx.init, params),
        ox.state_shardings(tx, params),
    )
    return h.compiled(h.stepper(tx), params, state, params)


def collectives(compiled):
    return re.findall(
        r" (all-\w+(?:-all)?|collective-permute|reduce-scatter)\(", compiled.as_text()
    )


@pytest.fixture(scope="module")
def flops_on_one_device():
    return program(ox.muon(0.1), jnp.zeros(()).sharding).cost_analysis()["flops"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "spec"), [((8, 1), P("data")), ((4, 2), P("data", "model")), ((8, 1), P())], ids=str
)
@pytest.mark.slow
def test_48_matrices_are_shared_out_in_a_few_collectives(kind, shape, spec, flops_on_one_device):
    mesh = jax.make_mesh(shape, BOTH, (kind,) * 2)
    tx = ox.muon(0.1) if spec else ox.shard_state(ox.muon(0.1), mesh, "data")
    with jax.set_mesh(mesh):
        compiled = program(tx, NamedSharding(mesh, spec))
    found, size = collectives(compiled), 4 * 8 * sum(a * b for a, b in LAYER)
    assert compiled.cost_analysis()["flops"] < flops_on_one_device / 6
    if spec:
        assert len(found) <= 24 and "all-gather" not in found
        assert h.temporaries(compiled) < 0.75 * size
    else:  # `shard_state` gathers each update.
        assert len(found) <= 24 + 48


def test_inside_shard_map_a_split_matrix_is_refused_and_a_whole_one_is_not():
    mesh, tx, w = jax.make_mesh((8,), ("data",)), ox.muon(0.1), h.tree(0, shapes={"w": (16, 8)})

    def step(w):
        return tx.update(w, tx.init(w), w)[0]

    expected = jax.jit(step)(w)
    with jax.set_mesh(mesh):
        h.assert_close(jax.jit(jax.shard_map(step, in_specs=P(), out_specs=P()))(w), expected)
        with pytest.raises(ValueError, match="'w' is split"):
            jax.jit(jax.shard_map(step, out_specs=P("data")))(jax.device_put(w, P("data")))


def test_shard_state_refuses_optaxs_muon_on_explicit_axes():
    mesh = jax.make_mesh((8,), ("data",))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"Use optaxx\.muon"):
        ox.shard_state(optax.contrib.muon(0.1), mesh, "data").init(jnp.ones((16, 8)))


def test_shard_state_still_takes_optaxs_muon_where_no_matrix_is_split():
    mesh, rule, w = (
        jax.make_mesh((8,), ("data",)),
        optax.contrib.muon(0.1),
        h.tree(0, shapes={"w": (7, 9)}),
    )
    with jax.numpy_rank_promotion("allow"):
        expected = h.run(rule, w, [w])[0]
        with jax.set_mesh(mesh):
            w = jax.device_put(w, P())
            h.assert_close(h.run(ox.shard_state(rule, mesh, "data"), w, [w])[0], expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "count"), [(AxisType.Auto, 1), (AxisType.Explicit, 1), (AxisType.Explicit, 2)], ids=str
)
def test_the_scratch_for_a_few_replicated_matrices_does_not_grow_with_the_mesh(kind, count):
    def scratch(devices):
        mesh = jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices])
        with jax.set_mesh(mesh):
            everywhere = NamedSharding(mesh, P())
            return h.temporaries(program(ox.muon(0.1), everywhere, [(4096, 64)] * count))

    assert scratch(8) < 1.5 * scratch(2)

"""The state of tables, to and from FBGEMM and in TorchRec's forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h

TX = ox.adagrad(0.1, row_wise=True)
SUMS = {"a": np.arange(3, dtype="float32"), "b": np.arange(3, 8, dtype="float32")}
TABLES = {k: jnp.ones((len(x), 4)) for k, x in SUMS.items()}


@pytest.mark.filterwarnings("ignore:::fbgemm_gpu", "ignore:::torch")  # Theirs, on import.
def test_a_run_of_fbgemm_comes_in_and_goes_back():
    pytest.importorskip("fbgemm_gpu")
    from benchmarks import pytorch, tables

    start, batches = tables.problem([3, 50, 400], 32, 5, 0.6)
    tx, names = tables.ADAGRAD, ["0", "1", "2"]

    def train(layer, batches):
        for ids in batches:
            (layer(*pytorch.without_padding(ids)).square().sum() / 2).backward()
        return [jnp.array(w.numpy()) for w in layer.split_embedding_weights()]

    def fbgemm(weights):
        return pytorch.fbgemm_tables(weights, tables.RATE, tables.EPS)

    weights = train(first := fbgemm(start), batches[:2])
    saved = first.get_optimizer_state()
    state = import_state(saved, tx.init(weights), weights, "torch", names=names, step=2)
    weights, state, _ = jax.jit(tables.train_step(tx))(weights, state, batches[2])
    like = (last := fbgemm(weights)).get_optimizer_state()
    out = export_state(state, weights, "torch", like=like, names=names)
    for theirs, ours in zip(like, out, strict=True):
        theirs["sum"].copy_(ours["sum"])
    h.assert_close(train(last, batches[:2]), train(first, [batches[2], *batches[:2]]))


@pytest.mark.parametrize(
    "saved",
    [
        {f"{k}.sum": x for k, x in SUMS.items()},
        {"state": {k: {f"{k}.momentum1": x} for k, x in SUMS.items()}},
        {
            "state": {i: {"sum": x[:, None], "step": 2.0} for i, x in enumerate(SUMS.values())},
            "param_groups": [{"params": [0, 1], "param_names": ["a", "b"]}],
        },
    ],
    ids=["flat", "fused", "RowWiseAdagrad"],
)
def test_each_form_comes_in_and_goes_back(saved):
    state = import_state(saved, TX.init(TABLES), TABLES, "torch", step=2)
    h.assert_close(optax.tree.get(state, "sum_of_squares"), SUMS, 0, 0)
    out = jax.tree.map(np.asarray, export_state(state, TABLES, "torch", like=saved))
    np.testing.assert_equal(out, jax.tree.map(np.asarray, saved))


def test_tables_may_be_joined_but_not_turned():
    saved, joined = {f"{k}.sum": x for k, x in SUMS.items()}, jnp.ones((8, 4))
    match = {"layout": lambda w: np.concatenate([w["a"], w["b"]]), "weights": TABLES}
    state = import_state(saved, TX.init(joined), joined, "torch", step=2, **match)
    np.testing.assert_array_equal(optax.tree.get(state, "sum_of_squares"), np.arange(8))
    np.testing.assert_equal(export_state(state, joined, "torch", **match), saved)
    square = {"a": jnp.ones((3, 3))}
    with pytest.raises(ValueError, match="'a' has one sum for each row"):
        import_state({"a.sum": SUMS["a"]}, TX.init(square), square, "torch", step=2, transpose=True)


def test_sums_of_the_other_kind_are_refused():
    full = ox.adagrad(0.1).init(TABLES)
    for saved, state in ((TX.init(TABLES), full), (full, TX.init(TABLES))):
        with pytest.raises(ValueError, match=r"misshapen: a\.sum"):
            import_state(export_state(saved, TABLES, "torch"), state, TABLES, "torch", step=0)


KEY = "ebc.embedding_bags.a.weight"
MEAN, SQUARES = -np.ones((3, 4), "float32"), np.full((3, 4), 2, "float32")


@pytest.mark.parametrize("groups", [{}, {"param_groups": [{"params": [KEY], "lr": 0.1}]}])
@pytest.mark.parametrize(
    ("tx", "slots", "fields"),
    [
        (TX, {"a.momentum1": SUMS["a"]}, ["sum_of_squares"]),
        (ox.adam(0.1), {"a.momentum1": MEAN, "a.exp_avg_sq": SQUARES}, ["mu", "nu"]),
        (ox.adam(0.1), {"a.momentum1": -MEAN, "a.momentum2": SQUARES}, ["mu", "nu"]),
        (ox.sgd(0.1, 0.9), {"a.momentum1": MEAN}, ["trace"]),
    ],
    ids=["adagrad", "adam", "older adam", "momentum"],
)
def test_torchrecs_first_slot_is_read_as_that_of_its_rule(tx, slots, fields, groups):
    tables = {"a": TABLES["a"]}
    saved = {"state": {KEY: slots}, **groups}
    state = import_state(saved, tx.init(tables), tables, "torch", names=["a"], step=3)
    h.assert_close([optax.tree.get(state, field)["a"] for field in fields], list(slots.values()))
    out = export_state(state, tables, "torch", like=saved, names=["a"])
    np.testing.assert_equal(jax.tree.map(np.asarray, out), jax.tree.map(np.asarray, saved))


def test_torchrecs_adam_is_not_read_as_adagrad():
    tables = {"a": TABLES["a"]}
    saved = {"state": {KEY: {"a.momentum1": -MEAN, "a.exp_avg_sq": SQUARES}}}
    with pytest.raises(ValueError, match=r"missing: a\.sum"):
        import_state(saved, ox.adagrad(0.1).init(tables), tables, "torch", names=["a"], step=3)


def test_fbgemms_list_may_hold_adams_moments():
    tables = {"a": TABLES["a"]}
    saved = [{"exp_avg": MEAN, "exp_avg_sq": SQUARES}]
    state = import_state(saved, ox.adam().init(tables), tables, "torch", names=["a"], step=3)
    out = export_state(state, tables, "torch", like=saved, names=["a"])
    np.testing.assert_equal(jax.tree.map(np.asarray, out), saved)


def test_a_state_dict_without_its_state_is_explained():
    saved = {"param_groups": [{"params": [0, 1], "param_names": ["a", "b"]}]}
    with pytest.raises(ValueError, match="no mapping under 'state'"):
        import_state(saved, TX.init(TABLES), TABLES, "torch")


def test_separate_tables_become_a_stack_and_go_back():
    saved = {"a.sum": np.arange(3, dtype="float32"), "b.sum": np.arange(3, 6, dtype="float32")}
    stack = jnp.ones((2, 3, 4))
    match = {"layout": lambda w: np.stack([w["a"], w["b"]]), "weights": {"a": MEAN, "b": MEAN}}
    template = ox.adagrad(0.1, row_wise=True, stacked=True).init(stack)
    state = import_state(saved, template, stack, "torch", step=2, **match)
    assert optax.tree.get(state, "sum_of_squares").tolist() == [[0, 1, 2], [3, 4, 5]]
    np.testing.assert_equal(export_state(state, stack, "torch", **match), saved)


@pytest.fixture
def one_process(monkeypatch):
    from tests.interop.test_frameworks import require

    torch = require("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch
    torch.distributed.destroy_process_group()


def as_dtensor(torch, x):
    from torch.distributed import device_mesh, tensor

    return tensor.distribute_tensor(x, device_mesh.init_device_mesh("cpu", (1,)), [tensor.Shard(0)])


def as_sharded_tensor(torch, x):
    from torch.distributed._shard import sharded_tensor as st

    shards = [
        st.Shard(x[a:b].clone(), st.ShardMetadata([a], [b - a], "rank:0/cpu"))
        for a, b in ((2, 5), (0, 2))
    ]
    return st.init_from_local_shards(shards, *x.shape)


@pytest.mark.parametrize("split", [as_dtensor, as_sharded_tensor])
@pytest.mark.filterwarnings("ignore:Please use DTensor:FutureWarning")
def test_torchrecs_slots_come_in_and_go_back_in_their_shards(split, one_process):
    torch, tables = one_process, {"b": TABLES["b"]}
    slot = split(torch, torch.tensor(SUMS["b"]))
    saved = {"state": {KEY: {"b.momentum1": slot}}}
    state = import_state(saved, TX.init(tables), tables, "torch", names=["b"], step=3)
    h.assert_close(optax.tree.get(state, "sum_of_squares")["b"], SUMS["b"])

    state = h.run(TX, tables, [tables], state)[1]
    out = export_state(state, tables, "torch", like=saved, names=["b"])
    assert type(out["state"][KEY]["b.momentum1"]) is type(slot)
    for theirs, gain in (out, 1), (saved, 0):
        back = import_state(theirs, TX.init(tables), tables, "torch", names=["b"], step=4)
        h.assert_close(optax.tree.get(back, "sum_of_squares")["b"], SUMS["b"] + gain)

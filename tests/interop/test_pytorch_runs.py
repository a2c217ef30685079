"""PyTorch's checkpoints, in the forms that people have them."""

import copy
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.interop.test_frameworks import require

torch = require("torch")
PARAMS = {"weight": jnp.ones((2, 3)), "bias": jnp.ones(2)}
ADAM = ox.adam().init(PARAMS)


def trained(make=torch.optim.AdamW, loss=lambda layer: layer(torch.ones(3)).sum(), **settings):
    layer = torch.nn.Linear(3, 2)
    optimizer = make(layer.named_parameters(), **settings)
    loss(layer).backward()
    optimizer.step()
    return layer, optimizer


def after(tx, steps, params=PARAMS):
    return h.run(tx, params, [params] * steps)[1]


def weights_of(model):
    return {k: w.detach().numpy().copy() for k, w in model.named_parameters()}


class Run:
    """What Hugging Face's `Trainer` does, on a small transformer with a convolution in front."""

    def __init__(self):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0)
        self.model = torch.nn.ModuleDict(
            {"conv": torch.nn.Conv2d(3, 8, 2), "layers": torch.nn.ModuleList([layer])}
        ).to(memory_format=torch.channels_last)
        self.model.layers.append(copy.deepcopy(layer))
        self.weights = dict(self.model.named_parameters())
        self.names = sorted(self.weights, key=lambda k: self.weights[k].ndim < 2)
        decaying = sum(w.ndim > 1 for w in self.weights.values())
        ordered = [self.weights[k] for k in self.names]
        groups = [{"params": ordered[:decaying]}, {"params": ordered[decaying:], "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1, fused=True)
        self.parts = {
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 20),
            "scaler": torch.amp.GradScaler("cpu", 64.0, growth_interval=4),
        }

    def gradients(self, step):
        grads = h.tree(step, shapes={k: tuple(w.shape) for k, w in self.weights.items()})
        grads["conv.bias"] *= np.inf if step == 2 else 1
        return jax.tree.map(np.array, grads)

    def train(self, steps):
        optimizer, scheduler, scaler = self.parts.values()
        for step in steps:
            grads = self.gradients(step)
            loss = sum((w * torch.tensor(grads[k])).sum() for k, w in self.weights.items())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()  # Also after an overflow, so it gets ahead of the optimizer.
            optimizer.zero_grad()

    def saved(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts.items()})


def to_flax(w):
    """Stacks the layers, splits the fused projection by head, and puts a kernel's channels last."""
    w = dict(w)
    conv = {"kernel": w.pop("conv.weight").transpose(2, 3, 1, 0), "bias": w.pop("conv.bias")}
    names = [k.removeprefix("layers.0.") for k in w if k.startswith("layers.0.")]
    layers = {k: np.stack([w[f"layers.{i}.{k}"].T for i in range(2)]) for k in names}
    fused = layers.pop("self_attn.in_proj_weight")
    layers |= {
        f"{k}_kernel": x.reshape(2, 8, 2, 4)
        for k, x in zip("qkv", np.split(fused, 3, -1), strict=True)
    }
    return {"conv": conv, "layers": layers}


@pytest.mark.parametrize("fresh_template", [False, True])
def test_a_whole_run_moves_in_and_back_out(fresh_template):
    rate, run = optax.linear_schedule(0.01, 0, 20), Run()
    adamw = ox.adamw(rate, weight_decay=0.1, mask=r"kernel|(proj|linear\d)\.weight")
    tx = ox.dynamic_loss_scale(adamw, growth_interval=4)
    run.train(range(5))
    params, saved = jax.tree.map(jnp.array, to_flax(weights_of(run.model))), run.saved()
    match = {"names": run.names, "layout": to_flax, "weights": run.weights}
    state = import_state(saved, tx.init(params), params, "torch", **match)

    step = jax.jit(h.stepper(tx))
    for i in range(5, 10):
        grads = optax.tree.scale(ox.scale_loss(1.0, state), to_flax(run.gradients(i)))
        params, state = step(params, state, grads)
    run.train(range(5, 10))
    h.assert_close(params, to_flax(weights_of(run.model)), 0, 1e-5)

    back = Run()
    back.model.load_state_dict(run.model.state_dict())
    like = back.saved() if fresh_template else saved
    out = export_state(state, params, "torch", like=like, learning_rate=rate, **match)
    assert out["scaler"] == run.saved()["scaler"]
    for name, part in back.parts.items():
        part.load_state_dict(out[name])
    for side in (run, back):
        side.train(range(10, 15))
    h.assert_close(weights_of(back.model), weights_of(run.model), 0, 1e-5)


def test_strides_follow_the_templates_state_too():
    run = Run()
    run.train(range(1))
    params, like = jax.tree.map(jnp.array, weights_of(run.model)), run.saved()["optimizer"]
    state = ox.adam().init(params)
    out = export_state(
        state, params, "torch", like=like, names=run.names, learning_rate=0.1, transpose=False
    )
    assert (
        out["state"][0]["exp_avg"].stride() == like["state"][0]["exp_avg"].stride() != (12, 4, 2, 1)
    )


@pytest.mark.parametrize("library", [ox, optax])
def test_the_rate_is_right_or_is_asked_for(library):
    rate, like = optax.linear_schedule(1.0, 0, 10), trained(lr=1.0)[1].state_dict()
    state = after(library.adam(rate), 8)
    with pytest.raises(ValueError, match="Pass learning_rate="):
        export_state(state, PARAMS, "torch", like=like)
    out = export_state(state, PARAMS, "torch", like=like, learning_rate=rate)
    assert out["param_groups"][0]["lr"] == pytest.approx(0.2)
    assert like["param_groups"][0]["lr"] == 1
    export_state(after(library.adam(1.0), 8), PARAMS, "torch", like=like)


def test_groups_with_different_rates_need_one_each():
    like = {"state": {}, "param_groups": [{"params": [k], "lr": len(k)} for k in PARAMS]}
    with pytest.raises(ValueError, match="one for each"):
        export_state(ADAM, PARAMS, "torch", like=like, learning_rate=0.5)
    out = export_state(ADAM, PARAMS, "torch", like=like, learning_rate=[0.5, lambda t: 0.25])
    assert [group["lr"] for group in out["param_groups"]] == [0.5, 0.25]


@pytest.mark.parametrize("flattened", [False, True])
def test_a_distributed_checkpoint_is_keyed_by_name(flattened):
    from torch.distributed.checkpoint import state_dict as dcp

    layer, optimizer = trained()
    options = {"options": dcp.StateDictOptions(flatten_optimizer_state_dict=flattened)}
    saved = dcp.get_optimizer_state_dict(layer, optimizer, **options)
    state = import_state(saved, ADAM, PARAMS, "torch")
    chex.assert_trees_all_equal(state, import_state(optimizer.state_dict(), ADAM, PARAMS, "torch"))
    out = export_state(after(ox.adam(), 2), PARAMS, "torch", like=saved)
    dcp.set_optimizer_state_dict(layer, optimizer, out, **options)
    h.assert_close(optimizer.state[layer.bias]["exp_avg"].numpy(), 0.19)


def test_a_state_that_went_through_json():
    saved = json.loads(json.dumps(trained()[1].state_dict(), default=torch.Tensor.tolist))
    h.assert_close(optax.tree.get(import_state(saved, ADAM, PARAMS, "torch"), "mu")["bias"], 0.1)


def test_a_parameter_that_never_had_a_gradient():
    saved = trained(loss=lambda layer: layer.weight.sum())[1].state_dict()
    saved["state"][0]["step"] += 5000
    with pytest.raises(ValueError, match=r"'bias' never had a gradient.*strict=False"):
        import_state(saved, ADAM, PARAMS, "torch")
    with pytest.warns(UserWarning, match="never had a gradient"):
        state = import_state(saved, ADAM, PARAMS, "torch", strict=False)
    moments = export_state(state, PARAMS, "torch")
    assert not moments["bias.exp_avg"].any()
    h.assert_close(moments["bias.exp_avg_sq"], saved["state"][0]["exp_avg_sq"].mean().item())


def test_a_sparse_momentum_buffer():
    table = torch.nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(table.named_parameters(), 0.1, 0.9)
    table(torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    saved, w = optimizer.state_dict(), {"weight": jnp.ones((4, 2))}
    state = import_state(saved, ox.sgd(0.1, 0.9).init(w), w, "torch", step=1)
    assert optax.tree.get(state, "trace")["weight"][:, 0].tolist() == [0, 2, 0, 0]
    optimizer.load_state_dict(export_state(state, w, "torch", like=saved))
    optimizer.step()
    h.assert_close(optimizer.state[table.weight]["momentum_buffer"][1].numpy(), 3.8)


def test_a_sparse_and_a_dense_optimizer_fill_one_state():
    model = torch.nn.Sequential(torch.nn.Embedding(6, 3, sparse=True), torch.nn.Linear(3, 1))
    table, *rest = model.named_parameters()
    both = [torch.optim.SparseAdam([table], 0.1), torch.optim.Adam(rest, 0.1)]

    def their_step(ids):
        model.zero_grad()
        model(torch.tensor(ids)).sin().sum().backward()
        for optimizer in both:
            optimizer.step()

    def loss(p):
        return jnp.sin(p["w0"][jnp.array([2, 4])] @ p["w1"].T + p["b1"][None]).sum()

    def names(name):
        return name[2] + name[0]

    def current():
        return {names(k): jnp.array(x) for k, x in weights_of(model).items()}

    def make(sparse=False):
        return ox.lazy(ox.adam(0.1, eps_placement="before_correction")) if sparse else ox.adam(0.1)

    their_step([1, 2])
    tx, params = ox.param_groups(make, [{"mask": "w0", "sparse": True}]), current()
    saved = [optimizer.state_dict() for optimizer in both]
    state = import_state(saved, tx.init(params), params, "torch", names=names)
    params, state = h.run(tx, params, [ox.sparse_value_and_grad(loss, "w0")(params)[1]], state)
    their_step([2, 4])
    h.assert_close(params, current(), 0, 1e-5)
    out = export_state(state, params, "torch", like=saved, names=names)
    for optimizer, x in zip(both, out, strict=True):
        h.assert_close(*jax.tree.map(np.asarray, (x["state"], optimizer.state_dict()["state"])))


def test_our_export_as_pytorchs_safetensors_reader_loads_it(tmp_path):
    import safetensors.numpy
    import safetensors.torch

    tx = ox.dynamic_loss_scale(ox.adam(state_dtype=jnp.bfloat16))
    state = after(tx, 2)
    safetensors.numpy.save_file(export_state(state, PARAMS, "optaxx"), tmp_path / "state")
    saved = safetensors.torch.load_file(tmp_path / "state")
    restored = import_state(saved, tx.init(PARAMS), PARAMS, "optaxx")
    chex.assert_trees_all_equal(restored, state, strict=True)


def test_a_changed_model():
    saved, params = trained()[1].state_dict(), {"weight": jnp.ones((4, 3)), "new": jnp.ones(1)}
    with pytest.warns(UserWarning, match=r"(?s)dropped: bias.*afresh: new.*from 2 to 4"):
        state = import_state(saved, ox.adam().init(params), params, "torch", strict=False)
    h.assert_close(optax.tree.get(state, "mu")["weight"][:, 0], np.array([0.1, 0.1, 0, 0]))


def test_an_export_is_checked_against_their_shapes():
    (layer, optimizer), params = trained(), {**PARAMS, "weight": jnp.ones((3, 2))}
    for given in ({"like": optimizer.state_dict()}, {"weights": layer.state_dict()}):
        with pytest.raises(ValueError, match=r"weight.exp_avg is .*see transpose"):
            export_state(ox.adam().init(params), params, "torch", **given)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda w: w | {"bias": w["bias"] * 0.5}, "casts or computes 'bias'"),
        (lambda w: w | {"bias": w["bias"][[0, 0]]}, "each entry of 'bias' to exactly one"),
        (lambda w: w | {"weight": w["weight"].T}, r"'weight' the shape \(3, 2\)"),
        (lambda w: {"bias": w["bias"]}, "gives no 'weight'"),
        (lambda w: w["frozen"], "asks for 'frozen'.*weights="),
    ],
)
def test_a_layout_that_cannot_be_undone_raises(layout, message):
    with pytest.raises(ValueError, match=message):
        import_state(trained()[1].state_dict(), ADAM, PARAMS, "torch", layout=layout)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"scheduler": {"last_epoch": 0}}, "count epochs"),
        ({"scaler": {"scale": 2.0}}, "no dynamic loss scale"),
    ],
)
def test_a_part_of_a_run_that_does_not_fit_is_named(part, message):
    with pytest.raises(ValueError, match=message):
        import_state({"optimizer": trained()[1].state_dict(), **part}, ADAM, PARAMS, "torch")


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3)])
def test_a_square_matrix_needs_a_word_on_its_layout(shape):
    params = {"w": jnp.arange(np.prod(shape), dtype=float).reshape(shape)}
    state = after(ox.adam(), 1, params)
    saved = export_state(state, params, "torch", transpose=False)
    with pytest.raises(ValueError, match=r"square 'w'.*layout=, or transpose="):
        export_state(state, params, "torch")
    with pytest.raises(ValueError, match="square 'w'"):
        import_state(saved, state, params, "torch", strict=False)
    turned = import_state(saved, state, params, "torch", layout=lambda x: {"w": x["w"].mT})
    h.assert_close(optax.tree.get(turned, "mu")["w"], 0.1 * params["w"].mT)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("key", ["optimizer_state_dict", "optimizer_states", "optimizer"])
def test_a_whole_checkpoint_is_refused_with_the_key_to_pass(key, strict):
    layer, optimizer = trained()
    entry = [optimizer.state_dict()] if key == "optimizer_states" else optimizer.state_dict()
    checkpoint = {"epoch": 3, "state_dict": layer.state_dict(), "lr_schedulers": [], key: entry}
    with pytest.raises(ValueError, match=rf"Pass its entry \['{key}'\]"):
        import_state(checkpoint, ADAM, PARAMS, "torch", strict=strict)
    assert ox.metrics(import_state(checkpoint[key], ADAM, PARAMS, "torch"))["step"] == 1


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_step_in_the_group_is_read_and_written(kind):
    saved = trained()[1].state_dict()
    saved["param_groups"][0]["step"] = kind(7)
    for slots in saved["state"].values():
        del slots["step"]
    assert ox.metrics(import_state(saved, ADAM, PARAMS, "torch"))["step"] == 7
    out = export_state(after(ox.adam(), 2), PARAMS, "torch", like=saved)
    step = out["param_groups"][0]["step"]
    assert step == 2 and type(step) is type(kind(7))
    assert out["state"][0].keys() == saved["state"][0].keys()


def test_a_rate_that_is_a_tensor_stays_one():
    optimizer = trained(lr=torch.tensor(0.5))[1]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    optimizer.step(), scheduler.step(), scheduler.step()
    like = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    out = export_state(after(ox.adam(), 2), PARAMS, "torch", like=like, learning_rate=0.25)
    for rate in out["optimizer"]["param_groups"][0]["lr"], *out["scheduler"]["_last_lr"]:
        assert isinstance(rate, torch.Tensor) and rate == 0.25
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(("second", "rates"), [(0.1, 0.5), (0.2, [0.5, 0.25])])
def test_a_flattened_checkpoint_has_one_rate_for_each_group(second, rates):
    from torch.distributed.checkpoint import state_dict as dcp

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": second}]
    optimizer = torch.optim.Adam(groups, 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    model(torch.ones(3)).sum().backward()
    optimizer.step(), scheduler.step()
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    flat = dcp.get_optimizer_state_dict(model, optimizer, options=options)

    params = jax.tree.map(jnp.array, weights_of(model))
    like = {"optimizer": flat, "scheduler": scheduler.state_dict()}
    out = export_state(after(ox.adam(), 2, params), params, "torch", like=like, learning_rate=rates)
    dcp.set_optimizer_state_dict(model, optimizer, out["optimizer"], options=options)
    expected = np.broadcast_to(rates, 2).tolist()
    assert [group["lr"] for group in optimizer.param_groups] == expected
    assert out["scheduler"]["_last_lr"] == expected

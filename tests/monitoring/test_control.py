"""The plateau, the stopping rules and their flags."""

import argparse

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

CASES = {case["name"]: case for case in h.recording("pytorch_translate")["control"]}
REASONS = {"time_limit": ox.StopReason.TIME, "stop_bleu": ox.StopReason.SCORE}


@pytest.mark.parametrize("name", [name for name in CASES if name != "nan_first"])
def test_recorded_runs(name):
    case = CASES[name]
    hyper = {"shrink_lr_no_best_tune_loss": 0, **case["hyper"]}  # The older commit lacks it.
    parser = argparse.ArgumentParser()
    ox.flags.add_control_arguments(parser)
    parser.set_defaults(**hyper)
    control = ox.flags.control_from_args(parser.parse_args([]))
    state = control.wrap(ox.sgd(case["hyper"]["lr"])).init(jnp.ones(1))
    stop, stopped = control.stopping.init(), False
    for event in case["events"]:
        loss = float(event["loss"]) if event["evaluated"] else None
        score = event.get("bleu") if control.eval_bleu else None
        stop = jax.jit(control.stopping.update)(
            stop, hours=event.get("elapsed_hr"), loss=loss, score=score
        )
        if event["evaluated"]:
            shrinks = not event["end_of_epoch"] and not event.get("step_skipped")
            state = control.plateau.report(state, loss, may_shrink=shrinks)
            assert stop.loss.since_best == event["loss_since_best"]
            assert stop.score.since_best == event.get("bleu_since_best", 0)
        assert stop.loss.is_best == (event.get("loss_since_best") == 0)
        assert ox.metrics(state)["learning_rate"] == event["lr_after"]
        assert bool(stop.reason) == event["stop"]
        if stop.reason and not stopped:
            stopped = True
            assert stop.reason == REASONS.get(name, ox.StopReason.LOSS)
    assert stopped == case["stopped"]


def test_a_nan_is_never_the_best():
    stopping = ox.EarlyStopping(loss_patience=3)
    state = stopping.update(stopping.init(), loss=np.nan, score=np.nan)
    assert (state.loss.is_best, state.score.is_best, state.loss.since_best) == (False, False, 1)
    state = stopping.update(state, loss=-5.0, score=-5.0)
    assert (state.loss.best, state.score.best, state.loss.is_best) == (-5, -5, True)


def test_time_before_a_resume_counts(monkeypatch):
    stopping = ox.EarlyStopping(max_hours=2)
    state = stopping.update(stopping.init(), hours=1.5)
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", iter([100.0, 100.0 + 3600]).__next__)
        hours = stopping.clock(state)()
    assert hours == 2.5
    state = stopping.update(state, hours=hours)
    assert ox.StopReason(state.reason) is ox.StopReason.TIME
    assert not ox.EarlyStopping(max_hours=3).update(state).reason


@pytest.mark.parametrize(("mode", "better"), [("min", -2.0), ("max", -0.5)])
def test_the_plateau_multiplies_a_schedule_lasts_and_does_not_recompile(mode, better):
    plateau = ox.scale_on_plateau(0, 0.5, mode=mode, min_scale=0.2)
    tx = ox.skip_nonfinite(optax.chain(ox.sgd(lambda count: count + 1.0), plateau))
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(lambda g, state: tx.update(g, state), n=1))
    state, steps = tx.init(jnp.ones(())), []
    for value in (-1.0, -1.0, better, np.nan, -1.0):
        step, state = update(jnp.ones(()), plateau.report(state, value))
        steps.append(-step)
    h.assert_close(steps, [1, 2 * 0.5, 3 * 0.5, 4 * 0.25, 5 * 0.2])


def test_a_report_needs_its_plateau():
    with pytest.raises(ValueError, match="has 0"):
        ox.scale_on_plateau().report(ox.adam().init(1.0), 1.0)


def test_the_flags_and_their_defaults():
    ox.flags.add_control_arguments(parser := argparse.ArgumentParser())
    assert vars(parser.parse_args([])) == {
        "stop_time_hr": -1,
        "stop_no_best_validate_loss": -1,
        "stop_no_best_bleu_eval": -1,
        "shrink_lr_no_best_tune_loss": 5,
        "lr_shrink": 0.1,
        "pruning_percentile": 0,
        "parameters_to_prune": "all",
        "loss_beam": 0,
        "disable_eval_bleu": False,
        "local_num_gpus": None,
    }
    args = parser.parse_args(["--disable-eval-bleu", "--loss-beam=3", "--local-num-gpus=1"])
    control = ox.flags.control_from_args(args)
    assert (control.eval_bleu, control.loss_beam, len(control.devices)) == (False, 3, 1)
    with pytest.raises(ValueError, match="--local-num-gpus is 99, but JAX has only"):
        ox.flags.control_from_args({"local_num_gpus": 99})


def test_a_time_limit_must_be_told_the_time():
    stopping = ox.EarlyStopping(max_hours=1.0)
    for update in stopping.update, jax.jit(stopping.update):
        with pytest.raises(ValueError, match=r"hours=clock\(\)"):
            update(stopping.init(), loss=1.0)
    told = stopping.update(stopping.init(), hours=2.0)
    assert stopping.update(told, loss=1.0).reason == ox.StopReason.TIME


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_gain_below_min_delta_is_no_improvement_as_in_pytorch(mode):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.ones(1)], 1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, mode, patience=99, threshold=0.1, threshold_mode="abs"
    )
    plateau, stopping = (
        ox.scale_on_plateau(mode=mode, min_delta=0.1),
        ox.EarlyStopping(min_delta=0.1),
    )
    state, stop, key = plateau.init(None), stopping.init(), {"min": "loss", "max": "score"}[mode]
    counts = []
    for loss in 3.0, 2.96, 2.92, 2.88, 2.87, 2.0:
        value = loss if mode == "min" else -loss
        theirs.step(value)
        state, stop = plateau.report(state, value), stopping.update(stop, **{key: value})
        assert state.progress.since_best == getattr(stop, key).since_best == theirs.num_bad_epochs
        counts.append(theirs.num_bad_epochs)
    assert counts == [0, 1, 2, 0, 1, 0]
    with pytest.raises(ValueError, match="min_delta"):
        ox.EarlyStopping(min_delta=-1)

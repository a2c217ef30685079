import argparse

import chex
import optax
import pytest

import optaxx as ox
from optaxx import flags
from tests import helpers as h


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_optimizer_arguments(parser)
    return parser.parse_args(line.split())


def test_debertas_defaults():
    recorded = h.cases("deberta")["defaults"]["hyper"]
    del recorded["total_steps"]
    assert len(recorded) == 16
    assert recorded.items() <= vars(parse("")).items()


@pytest.mark.parametrize(
    "args",
    [
        parse("--fp16 True --opt_type admax --lookahead_k 2 --learning_rate 5e-2"),
        parse("--fp16 --opt-type AdaMax --lookahead-k=2 --learning-rate .05 --with-radam no"),
        {"fp16": "ON", "opt-type": "admax", "lookahead_k": 2.0, "learning_rate": "5e-2"},
        {"fp16": 1, "opt_type": " admax", "--lookahead_k": "2", "Learning_Rate": 0.05}
        | {"epsilon": None, "batch_size": 8},
    ],
)
def test_every_spelling_builds_the_same_optimizer(args):
    recipe = ox.recipes.deberta(4, fp16=True, opt_type="admax", lookahead_k=2, learning_rate=0.05)
    runs = (
        h.run(tx, h.tree(), h.gradients(3)) for tx in (flags.optimizer_from_args(args, 4), recipe)
    )
    chex.assert_trees_all_equal(*runs)


def test_minus_one_means_off():
    args = parse("--lookahead_k -1 --warmup_proportion -1 --max_grad_norm -1 --fp16 false")
    state = flags.optimizer_from_args(args, 10).init(h.tree())
    assert "loss_scale" not in ox.metrics(state)
    assert "LookaheadState" not in repr(state)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp16", "maybe"),
        ("adam_beta2", "1"),
        ("learning_rate", "5,0"),
        ("learning_rate", "nan"),
        ("scale_steps", "2.5"),
        ("lr_schedule", "cosine"),
        ("warmup_proportion", "-0.5"),
        ("no_decay", "(bias"),
    ],
)
def test_a_bad_value_names_its_flag(name, value, capsys):
    with pytest.raises(SystemExit):
        parse(f"--{name} {value}")
    assert f"error: argument --{name}" in capsys.readouterr().err
    with pytest.raises(ValueError, match=name):
        flags.optimizer_from_args({name: value}, 10)


def test_a_config_that_misspells_or_repeats_a_flag():
    with pytest.warns(UserWarning, match="Did you mean 'learning_rate'"):
        flags.optimizer_from_args({"learnig_rate": 0.1}, 10)
    with pytest.raises(ValueError, match="given twice"):
        flags.optimizer_from_args({"learning_rate": 0.1, "learning-rate": 0.2}, 10)


def test_an_empty_no_decay_spares_nothing():
    tx = flags.optimizer_from_args({"no_decay": [], "learning_rate": 1, "weight_decay": 0.5}, 0)
    params = h.tree()
    end, _ = h.run(tx, params, [optax.tree.zeros_like(params)])
    h.assert_close(end, optax.tree.scale(0.5, params))


def test_the_optimizers_section_is_taken():
    tx = flags.optimizer_from_args({"optimizer": {"learning_rate": 0.5}, "data": {"seed": 1}}, 0)
    assert ox.metrics(tx.init(h.tree()))["learning_rate"] == 0.5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lr": 0.5}, "'lr'.*learning_rate"),
        ({"adam_epsilon": 1e-8}, "'adam_epsilon'.*by epsilon"),
        ({"warmup_steps": 100}, "'warmup_steps'.*warmup_proportion"),
        ({"optimizer": "adamw"}, "'optimizer'.*opt_type"),
        ({"optimizer": {"fused": True}}, "'optimizer.fused'.*no such setting"),
        ({"train": {"learning_rate": 0.5}}, "'train.learning_rate'.*Move it"),
        ({"batch_size": 8}, "no setting of the optimizer"),
        ({}, "is empty"),
    ],
)
def test_a_setting_that_is_not_taken_is_named(config, message):
    with pytest.warns(UserWarning, match=message):
        flags.optimizer_from_args(config, 10)


def test_an_empty_file():
    with pytest.raises((TypeError, ValueError), match="empty"):
        flags.optimizer_from_args(None, 10)

import argparse
import configparser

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
        | {"epsilon": None},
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
    with pytest.raises(ValueError, match="nearest is 'learning_rate'"):
        flags.optimizer_from_args({"learnig_rate": 0.1}, 10)
    with pytest.raises(ValueError, match="given twice"):
        flags.optimizer_from_args({"learning_rate": 0.1, "learning-rate": 0.2}, 10)


def test_an_empty_no_decay_spares_nothing():
    tx = flags.optimizer_from_args({"no_decay": [], "learning_rate": 1, "weight_decay": 0.5}, 0)
    params = h.tree()
    end, _ = h.run(tx, params, [optax.tree.zeros_like(params)])
    h.assert_close(end, optax.tree.scale(0.5, params))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lr": 0.5}, "'lr' .* nearest is 'learning_rate'"),
        ({"learning_rate": 0.5, "adam_epsilon": 1e-8}, "'adam_epsilon' .* nearest is 'epsilon'"),
        ({"optimizer": {"learning_rate": 0.5}}, "'optimizer' .* pass only the section"),
        ({"optimizer.learning_rate": 0.5}, "nearest is 'learning_rate'"),
        ({"batch_size": None}, "'batch_size' is not a flag"),
        (argparse.Namespace(lr=0.5, fp16=True), "'lr' is not a flag"),
    ],
)
def test_a_key_that_would_be_ignored_raises(config, message):
    with pytest.raises(ValueError, match=message):
        flags.optimizer_from_args(config, 10)


def test_a_namespace_from_our_parser_may_have_other_arguments():
    args = parse("--learning_rate 0.5")
    args.batch_size = 8
    assert ox.metrics(flags.optimizer_from_args(args, 0).init(h.tree()))["learning_rate"] == 0.5


def test_a_setting_may_be_an_attribute_of_a_class():
    config = type("Config", (), {"learning_rate": 0.5})()
    assert ox.metrics(flags.optimizer_from_args(config, 0).init(h.tree()))["learning_rate"] == 0.5


@pytest.mark.parametrize(
    "read", [flags.control_from_args, lambda x: flags.optimizer_from_args(x, 1)]
)
def test_an_object_without_our_flags_is_refused(read):
    nested = argparse.Namespace(train=argparse.Namespace(learning_rate=0.5, stop_time_hr=2))
    with pytest.raises(TypeError, match="none of the flags"):
        read(nested)


def test_an_ini_file_is_read_by_its_section():
    config = configparser.ConfigParser()
    config.read_string("[training]\nStop-Time-Hr = 2\n")
    with pytest.raises(ValueError, match="pass only the section"):
        flags.control_from_args(config)
    assert flags.control_from_args(config["training"]).stopping.max_hours == 2


@pytest.mark.parametrize("name", ["max_grad_norm", "weight_decay", "warmup_proportion"])
def test_null_is_refused_where_it_could_mean_off_and_the_advice_works(name):
    with pytest.raises(ValueError, match=f"{name} is null") as error:
        flags.optimizer_from_args({name: None}, 10)
    off = str(error.value).partition("Write ")[2].split()[0]
    runs = (
        h.run(tx, h.tree(), h.gradients(3))[0]
        for tx in (flags.optimizer_from_args({name: off}, 10), ox.recipes.deberta(10, **{name: 0}))
    )
    chex.assert_trees_all_equal(*runs)


def test_an_empty_file():
    with pytest.raises((TypeError, ValueError), match="empty"):
        flags.optimizer_from_args(None, 10)

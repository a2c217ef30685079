"""The README, the docs, the notebooks and the examples, run as a user would run them."""

import re
import runpy
import subprocess
import sys

import jax
import pytest

import optaxx
from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_speed")]
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs_as_one_script(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import torch" in code:
        pytest.importorskip("torch", reason="torch is absent: make test EXTRAS=dev,frameworks")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code)
    assert "assert " in code
    with jax.numpy_rank_promotion("allow"):
        runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", ["sharding.md", "language-model.md"])
def test_a_page_about_meshes_runs_on_eight_devices(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_importing_does_not_start_jax():
    """Its number of devices, like `jax.distributed`, can be set only before it starts."""
    script = (
        "import jax, optaxx; jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


def test_only_the_feature_that_needs_one_of_jaxs_less_stable_names_fails_without_it():
    script = """
import sys, jax, optax, pytest
import jax.interpreters.partial_eval
del jax.interpreters.partial_eval.dce_jaxpr
sys.modules["jax.experimental.layout"] = None
import optaxx
w = jax.numpy.ones((2, 2))
jax.eval_shape(optaxx.adam().update, w, optaxx.adam().init(w))
pytest.raises(ImportError, optaxx.sparse_value_and_grad(lambda w: w[0].sum(), True), w)
pytest.raises(ImportError, optaxx.table_layouts, w, True)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: optaxx\.(\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    public = []
    for name in optaxx.__all__:
        inside = getattr(getattr(optaxx, name), "__all__", None)
        public += [f"{name}.{x}" for x in inside] if inside else [name]
    assert sorted(listed) == sorted(public)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_a_notebook_runs_and_is_saved_with_its_plots(path, tmp_path):
    text, path = path.read_text(), tmp_path / path.name
    assert "image/png" in text
    path.write_text(text.replace("STEPS = 400  # Of each run.", "STEPS = 50"))  # Muon has 15 runs.
    subprocess.run(
        [sys.executable, "-c", "from nbclient.cli import main; main()", path], check=True
    )


def example(line):
    name, *args = line.split()
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def numbers(pattern, text):
    return [float(x) for x in re.findall(pattern, text)]


def test_word_vectors_are_the_same_dense_and_deferred():
    dense, lazy, deferred = numbers(
        r"(?m)^(?:dense|lazy|deferred) +(\S+)", example("word_vectors.py --steps 60")
    )
    assert deferred == pytest.approx(dense, abs=2e-4)
    assert dense < lazy


def test_a_hash_grid_fits_a_photograph_alike_dense_and_deferred():
    out = example("hash_grid.py --steps 60")
    dense, deferred = numbers(r"(?m)^(?:dense|deferred) +(\S+)", out)
    assert deferred == pytest.approx(dense, abs=0.05)
    assert dense > 17


def test_the_recommender_learns_alike_with_far_less_state():
    out = example("recommender.py --steps 100")
    lines = out.splitlines()[-6:-3]
    dense, sparse, row_wise = (
        [float(x.replace(",", "")) for x in line.split()[1:]] for line in lines
    )
    assert sparse[:2] == pytest.approx(dense[:2], abs=2e-3)  # The loss and the AUC.
    assert min(dense[1], row_wise[1]) > 0.7
    assert row_wise[3] < dense[3] / 30
    assert numbers(r"(\d+) evictions", out.replace(",", ""))[0] > 100
    assert numbers(r"published ([\d.]+)%", out)[0] < 20


def test_a_pretrained_model_trains_alike_in_compact_state():
    out = example(
        "compact.py --steps 4 --held-out 1 --learning-rate 1e-4 --runs float32 24-bit stochastic "
        "compact-lion"
    )
    (before,), lines = numbers(r"Before: (\S+)", out), out.splitlines()[-4:]
    wide, *compact, lion = ([float(x) for x in line.split()[1:4]] for line in lines)
    assert wide[0] < 0.995 * before < 5
    assert [run[0] for run in compact] == pytest.approx([wide[0]] * 2, rel=0.005)
    assert [round(run[2], 1) for run in (wide, *compact, lion)] == [8, 3, 2, 1]
    assert lion[0] < before


def test_a_pretrained_model_trains_alike_in_the_backward_pass_and_in_less_memory():
    out = example("full_fine_tune.py --steps 3 --held-out 1 --learning-rate 1e-4")
    (before,) = numbers(r"Before: (\S+)", out)
    ordinary_loss, our_loss = numbers(r"(?:train_step|step_in_backward) +(\S+)", out)
    ordinary_peak, our_peak = numbers(r"(?:train_step|step_in_backward) +\S+ +(\S+)", out)
    assert ordinary_loss < 0.995 * before
    assert our_loss == pytest.approx(ordinary_loss, rel=0.001)
    assert our_peak < 0.95 * ordinary_peak


def test_the_fine_tune_learns():
    out = example(
        "finetune.py --pretraining-steps 5 --steps 15 "
        "--opt_type admax --lookahead_k 3 --learning-rate 1e-2"
    )
    losses = numbers(r"held-out loss ([\d.]+)", out)
    assert losses[-1] < 0.9 * losses[0]
    assert "Update   15" in out


def test_translation_obeys_its_flags(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    out = example(
        "translate.py --warmup-steps 3 --steps 50 --validate-every 1 --sequence-steps 1 "
        "--lr 0 --stop-no-best-validate-loss 2 --stop-no-best-bleu-eval 0 --disable-eval-bleu "
        "--pruning-percentile 50 --parameters-to-prune lstm --loss-beam 2 --local-num-gpus 2 "
        "--shrink-lr-no-best-tune-loss 1 --lr-shrink 0.5"
    )
    assert "split over 2 device(s)" in out
    assert numbers(r"rate x(\S+)", out) == [1, 1, 0.5, 0.25]
    assert "Stopped: no better loss" in out
    assert "a beam of 2" in out
    assert "BLEU" not in out
    assert 30 < numbers(r"([\d.]+)% of weights", out)[0] < 45

"""The benchmark refuses unfair comparisons, and the docs say what it measured."""

import subprocess
import sys
import time

import optax
import pytest

import optaxx as ox
from benchmarks import harness, pages, records, report
from tests import helpers as h


@pytest.mark.parametrize(("rate", "same"), [(0.1, True), (0.103, False), (0.0, False)])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_peer_must_reach_the_same_weights(rate, same):
    sides = {harness.OURS: ox.adam(0.1), "optax": optax.adam(rate)}
    contenders = {k: harness.optimizer(tx, h.tree(), h.gradients(2)) for k, tx in sides.items()}
    if same:
        harness.check(harness.Case(contenders, 1))
    else:
        with pytest.raises(ValueError, match="optax does other work"):
            harness.check(harness.Case(contenders, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")
def test_another_busy_process_disturbs_a_run():
    from benchmarks import runs

    disturbed, end = runs.watch(), time.time() + 1
    subprocess.run([sys.executable, "-c", f"import time\nwhile time.time() < {end}: 0"], check=True)
    assert disturbed()


def test_a_row_gives_the_median_ratio_its_losses_and_any_disturbance():
    kept = {"optaxx": [0.001, 0.002, 0.003], "peer": [0.003, 0.004, 0.003]}
    default = {"optaxx": [0.002] * 3, "peer": [0.001] * 3}
    result = {"seconds": {"kept": kept, "default": default}, "scratch": 0.01, "disturbed": True}
    assert report.steps({"Chip": {"Step": result}}, ["Step"]).splitlines()[-1] == (
        "| Step (DISTURBED) | 2.00 ±50% | 1% | peer **0.50x** to 2.0x |"
    )


def test_a_headline_is_the_lowest_ratio_of_any_processor_and_allocator():
    recorded = records.load()
    some = next(results["LAMB"] for results in recorded.values() if "LAMB" in results)
    seconds = {"kept": {"optaxx": [1], "optax": [9]}, "default": {"optaxx": [4], "optax": [1]}}
    recorded["Chip"] = {"LAMB": some | {"seconds": seconds}}
    assert "| LAMB | **0.25x** |" in report.blocks(recorded)["headlines"]


@pytest.mark.parametrize("name", report.PAGES)
def test_the_docs_hold_the_recorded_figures(name):
    page = (h.ROOT / name).read_text()
    blocks = report.blocks(records.load())
    assert any(block in page for block in blocks.values())
    assert pages.filled(page, blocks) == page

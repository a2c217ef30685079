import re
import subprocess
import sys

import numpy as np
import pytest

from optaxx.demo import _text
from optaxx.demo.__main__ import main

TEXT = "Voilà un café, naïve déjà vu.\nSecond line.\n" * 400


@pytest.mark.slow
def test_beats_the_frequency_baseline_and_plots(tmp_path, full_speed):
    command = [sys.executable, "-m", "optaxx.demo", "--steps", "120", "--plot", "curves.png"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loss, baseline = re.search(r"Held-out loss +(\S+) .*: (\S+)\)", out.stdout).groups()
    assert float(loss) < 0.7 * float(baseline)
    assert "steps skipped" in out.stdout
    assert "stock optax" in out.stdout
    assert [p.read_bytes()[1:4] for p in tmp_path.iterdir()] == [b"PNG"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_reads_alike(tmp_path, encoding):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert _text.read(tmp_path / "a") == TEXT.strip().encode()


def test_a_legacy_encoding_keeps_its_bytes(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.encode("cp1252"))
    assert _text.read(tmp_path / "a") == TEXT.strip().encode("cp1252")


def test_held_out_text_is_not_trained_on():
    corpus = _text.split(TEXT.encode())
    both = np.concatenate([corpus.train, corpus.held_out])
    assert sorted(both) == list(range(len(corpus.data)))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--text missing", "--text missing: No such file or directory."),
        ("--text empty", "--text empty: has 0 bytes of text; the demo needs 10,000."),
        ("--text tiny", "--text tiny: has 5 bytes of text; the demo needs 10,000."),
        ("--steps 0", "--steps must be a positive 32-bit number, got 0."),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "tiny").write_text("hello")
    with pytest.raises(SystemExit) as exit:
        main(args.split())
    assert exit.value.code == message

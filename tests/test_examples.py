import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_running_average():
    assert run("examples/running_average.py").split() == ["2.0", "4.0", "10.0"]


def test_sentence_similarity():
    output = run("examples/sentence_similarity.py")
    pairs = re.findall(r"^ *(-?\d\.\d+) +(-?\d\.\d+)  ", output, re.MULTILINE)
    assert len(pairs) == 4
    for eager, compiled in pairs:
        assert float(compiled) == pytest.approx(float(eager), abs=0.02)
    assert "Size:" in output
    assert "Speed:" in output


@pytest.mark.slow
def test_the_benchmark_reports_each_engine():
    options = ["--tokens", "8", "--rounds", "1", "--engines", "turbine_te", "onnxruntime", "--precisions", "float32"]
    rows = [line.split() for line in run("-m", "benchmarks", "minilm", *options).splitlines()[-2:]]
    assert [row[0] for row in rows] == ["turbine_te", "onnxruntime"]
    assert all(float(row[4]) < 1e-4 for row in rows)


def test_training_under_delayed_scaling():
    output = run("examples/train_delayed_scaling.py")
    losses = [tuple(map(float, line.split()[1:])) for line in output.splitlines()[1:-1]]
    assert losses[-1][1] < losses[0][1] / 100
    for float32, fp8 in losses:
        assert fp8 == pytest.approx(float32, rel=0.25)
    assert float(re.search(r"([\d.]+)%", output)[1]) > 99


@pytest.mark.parametrize(("example", "fact"), [("shared_weights", "1 weight"), ("key_value_cache", "64 tokens")])
def test_modules_of_several_functions(example, fact):
    lines = run(f"examples/{example}.py").splitlines()
    assert [line.partition(",")[0].partition(".")[2] for line in lines] == [f"vmfb: {fact}", f"onnx: {fact}"]
    assert all(float(line.split()[-1]) < 1e-5 for line in lines)

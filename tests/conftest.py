import itertools
import os
import random

import onnx
import pytest
import torch
from hypothesis import HealthCheck, settings

import turbine_te as tte
from turbine_te import aot

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as `load` does, for the tests that import onnxruntime first
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test, all but a seeded share of the cases are `slow`."""
    cases = {}
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases.setdefault((item.originalname, marker.kwargs["one_in"]), []).append(item)
    for (name, one_in), group in cases.items():
        for item in random.Random(name).sample(group, len(group) * (one_in - 1) // one_in):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifacts")
    return (folder / str(number) for number in itertools.count())


@pytest.fixture(scope="session")
def build(artifacts):
    """Exports a model to IREE, and loads it."""

    def run(model, *args, target="host", **options):
        path = next(artifacts).with_suffix(".vmfb")
        aot.export(model, *args, **options).compile(path, target=target)
        return tte.load(path)

    return run


@pytest.fixture(scope="session")
def build_onnx(artifacts):
    def run(model, *args, **options):
        path = next(artifacts).with_suffix(".onnx")
        aot.export(model, *args, **options).save_onnx(path)
        onnx.checker.check_model(path, full_check=True)
        return tte.load(path)

    return run


@pytest.fixture(scope="session", params=["iree", "onnx"])
def deploy(request, build, build_onnx):
    """The same, on each back end."""
    return build if request.param == "iree" else build_onnx

import itertools

import pytest
import torch
from hypothesis import HealthCheck, settings

import turbine_te as tte
from turbine_te import aot

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Exports, compiles and loads a model."""
    folder, numbers = tmp_path_factory.mktemp("artifacts"), itertools.count()

    def run(model, *args, target="host", **options):
        path = folder / f"{next(numbers)}.vmfb"
        aot.export(model, *args, **options).compile(path, target=target)
        return tte.load(path)

    return run

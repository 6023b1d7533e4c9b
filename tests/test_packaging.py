"""The package as users install it: in a new environment, and used outside the checkout."""

import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch

from tests.documents import ROOT, blocks_of, copy_checkout, shell

pytestmark = pytest.mark.slow
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# A part of each stage: capture, state, dynamic sizes, control flow, FP8, both back ends and every front end.
CROSS_SECTION = [
    "tests/test_stored_formats.py",
    *(
        f"tests/test_docs.py::test_a_page[docs/{page}.md]"
        for page in ("compiled_module", "custom_ops", "layers", "onnx")
    ),
    "tests/faults/test_names.py::test_any_names_work_and_the_files_can_be_moved[vmfb-True]",
    "tests/dynamo/test_dynamic_shapes.py::test_paths_for_different_sizes_share_state",
    "tests/dynamo/test_control_flow.py::test_control_flow_in_programs_and_procedures",
    "tests/llm/test_export.py::test_a_refused_call_leaves_the_cache",
    "tests/test_torch_compile.py::test_graph_breaks_mutation_and_views",
    "tests/cli/test_saved_programs.py::test_a_saved_program_is_exported",
]


def oldest_requirements():
    declared = [
        *PROJECT["dependencies"],
        *(each for extra in ("hf", "onnx") for each in PROJECT["optional-dependencies"][extra]),
    ]
    return [re.sub(r"[>~]=([\d.]+).*", r"==\1", requirement) for requirement in declared]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    copy_checkout(folder := tmp_path_factory.mktemp("clone"))
    shell("git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all", folder)
    return folder


@pytest.fixture(scope="module", params=["newest", "oldest"])
def environment(request, clone, tmp_path_factory):
    """The README's command brings the newest versions, unless the oldest that are declared are there already."""
    folder = tmp_path_factory.mktemp(request.param)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if request.param == "oldest":
        shell(f"pip install {' '.join(oldest_requirements())}", clone, folder)
    shell(next(line for line in blocks_of("README.md")[0].lines if line.startswith("pip install")), clone, folder)
    print(shell("pip freeze", clone, folder))
    yield folder
    shutil.rmtree(folder)  # it has gigabytes


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_s_example(environment, clone, tmp_path, source):
    shell("pip uninstall -y turbine-te", tmp_path, environment)
    if source == "wheel":
        shell(f"pip wheel --no-deps '{clone}' && pip install turbine_te-*.whl", tmp_path, environment)
    else:
        shell(f"pip install 'git+{clone.as_uri()}'", tmp_path, environment)
    example = next(block.text for block in blocks_of("README.md") if block.language == "python")
    (tmp_path / "example.py").write_text(example)
    assert shell("python example.py", tmp_path, environment).strip() == "torch.Size([100, 10])"
    assert "main" in shell("turbine-te inspect model.vmfb && pip check", tmp_path, environment)

    (installed,) = environment.glob("lib/*/site-packages/turbine_te")
    assert (installed / "py.typed").exists()
    ours, theirs = ({file.relative_to(top) for file in top.rglob("*.py")} for top in (installed, clone / "turbine_te"))
    assert ours == theirs


def test_a_cross_section_of_the_tests(environment, clone, tmp_path):
    shutil.copytree(clone, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("turbine_te*", "build"))
    chosen = " ".join(f"'{each}'" for each in CROSS_SECTION)
    shell(f"pip install pytest hypothesis && pytest -q {chosen}", tmp_path, environment)


@pytest.mark.parametrize("environment", ["newest"], indirect=True)
def test_the_readme_s_make_commands(environment, clone):
    demo, test = (line.partition("#")[0] for line in blocks_of("README.md")[0].lines if line.startswith("make"))
    options = f"VENV='{environment}' --old-file '{environment}/installed'"
    assert "Speed:" in shell(f"{demo} {options}", clone, environment)
    assert "pytest" in shell(f"{test} {options} --dry-run", clone, environment)
    assert test.strip() in (ROOT / ".ci" / "run").read_text().splitlines()


def test_the_deployment_has_neither_torch_nor_the_compiler(tmp_path, monkeypatch):
    copy_checkout(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    export, *commands = blocks_of("docs/installing.md")
    torch.manual_seed(0)
    exec(export.text, {})
    shell("".join(block.text for block in commands), tmp_path)
    assert not re.search(
        "torch|compiler|onnx|sympy", shell("deployed/bin/pip freeze", tmp_path).replace(str(tmp_path), "")
    )
    torch.manual_seed(0)
    expected = torch.nn.Linear(8, 4)(torch.ones(8))
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-6)

    shell("deployed/bin/pip install onnx onnxruntime", tmp_path)
    shell("deployed/bin/turbine-te bench tests/stored/3/model.onnx --seconds 0.1", tmp_path)

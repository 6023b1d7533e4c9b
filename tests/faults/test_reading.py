"""A file that is not what it should be gets an error that says so."""

import contextlib
import copy
import gzip
import json
import os
import pickle

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import turbine_te as tte
from tests.support import Call
from turbine_te import TurbineError, aot
from turbine_te.errors import ArtifactError, ExportError
from turbine_te.runtime import iree_session, onnx_files
from turbine_te.runtime.manifest import FORMAT_VERSION, MANIFEST_KEY, MAX_BYTES, Tree
from turbine_te.runtime.manifest_reader import parse_manifest
from turbine_te.runtime.model import read_manifest
from turbine_te.runtime.structure import Record, unflatten

FILES = ["m.vmfb", "m.irpa", "m.safetensors", "m.onnx", "m.1.onnx", "m.onnx.data"]


@pytest.fixture
def folder(old, tmp_path):
    old.copy_to(tmp_path)
    save_file(old.model.state_dict(), tmp_path / "m.safetensors")
    return tmp_path


def load_with(path):
    """The artifact that has that file."""
    module = path.with_name("m.onnx" if "onnx" in path.name else "m.vmfb")
    return tte.load(module, params=path if path.suffix == ".safetensors" else None)


@pytest.mark.parametrize("file", FILES)
def test_a_file_cut_anywhere_is_refused_by_name(folder, file):
    content = (path := folder / file).read_bytes()
    needed = len(content.rstrip(b"\0")) if file == "m.irpa" else len(content)  # an archive ends in padding
    for length in sorted({*range(0, 70, 3), *range(70, needed, needed // 20), needed - 1}, reverse=True):
        os.truncate(path, length)
        with pytest.raises(ArtifactError, match=f"{file}' (is cut short|has no manifest: it is cut short|.* empty)"):
            load_with(path)


def test_a_module_with_damaged_code_is_refused(folder):
    content = (path := folder / "m.vmfb").read_bytes()
    for place in (300, content.index(b"\x7fELF") + 2000, len(content) - 64):
        path.write_bytes(
            content[:place] + bytes(byte ^ 0x55 for byte in content[place : place + 64]) + content[place + 64 :]
        )
        with pytest.raises(ArtifactError, match="damaged"):
            tte.load(path)


@pytest.mark.parametrize("file", FILES[:5])
def test_a_file_of_another_kind_is_named_for_what_it_is(folder, file):
    torch.save({"weight": torch.ones(2)}, folder / "m.pt")
    known = {"an IREE module": "m.vmfb", "an IREE parameter archive": "m.irpa", "a safetensors file": "m.safetensors"}
    known |= {"an ONNX model": "m.onnx", "a zip file or a pickle": "m.pt"}
    others = {kind: (folder / each).read_bytes() for kind, each in known.items() if each[-4:] != file[-4:]}
    others["a Git LFS pointer"] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    others |= {"a web page": b"\n<!DOCTYPE html>", "compressed with gzip": gzip.compress(b"x"), "empty": b""}
    for kind, content in others.items():
        (folder / file).write_bytes(content)
        with pytest.raises(ArtifactError, match=f"{file}' is not .*: it is {kind}"):
            load_with(folder / file)
    for make, kind in [(os.mkfifo, "no regular file"), (os.mkdir, "a folder")]:
        (folder / file).unlink()
        make(folder / file)
        with pytest.raises(ArtifactError, match=f"it is {kind}"):
            load_with(folder / file)


def test_a_missing_file_is_named(folder):
    for file in ("m.irpa", "m.1.onnx", "m.onnx.data"):
        (folder / file).unlink()
        with pytest.raises(ArtifactError, match=file):
            load_with(folder / file)


def test_a_further_onnx_file_is_not_taken_for_the_first(folder):
    with pytest.raises(ArtifactError, match="load the file without a number"):
        tte.load(folder / "m.1.onnx")


def test_newer_formats_are_refused(folder):
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    onnx.helper.set_model_props(model, {MANIFEST_KEY: json.dumps({"version": FORMAT_VERSION + 1, "novelty": 1})})
    onnx.save(model, folder / "m.onnx")
    with pytest.raises(ArtifactError, match=f"has format {FORMAT_VERSION + 1}.*\n.*upgrade"):
        tte.load(folder / "m.onnx")
    with (folder / "m.irpa").open("r+b") as archive:
        archive.write(b"IRPA\x09")
    with pytest.raises(ArtifactError, match=r"m\.irpa'.* version 9"):
        tte.load(folder / "m.vmfb")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("file", ["m.pt", "m.irpa", "m.safetensors"])
def test_a_pickle_is_never_loaded(folder, file):
    (folder / file).write_bytes(pickle.dumps(Touch(folder / "ran")))
    for read in (tte.load, aot.ParameterArchive, lambda path: tte.load(folder / "m.vmfb", params=path)):
        with pytest.raises(ArtifactError, match=file):
            read(folder / file)
    assert not (folder / "ran").exists()


def test_a_manifest_cannot_have_a_class_run_its_code():
    tree = Tree("record", [Tree("constant", constant=3)], ["margin"], record_type="turbine_te.recipe:DelayedScaling")
    assert tte.recipe.DelayedScaling.__post_init__
    assert type(unflatten(tree, iter(()), with_classes=True)) is Record


def test_the_limits_of_a_manifest():
    for text, message in [(" " * (MAX_BYTES + 1), "larger than"), ("[" * 10**6, "nested more than 128 deep")]:
        with pytest.raises(ArtifactError, match=message):
            parse_manifest(text, "m.vmfb")
    brackets = '[{\\"' * 200
    assert parse_manifest(f'{{"version":1,"entry_points":[],"tensors":[],"gpu":"{brackets}"}}', "m").gpu == '[{"' * 200


@pytest.mark.parametrize("depth", [55, 70])
def test_what_could_not_be_loaded_is_refused_at_export(build_onnx, depth):
    def nest(x):
        for _ in range(depth):
            x = [x]
        return x

    with pytest.raises(ExportError, match="nested more") if depth == 70 else contextlib.nullcontext():
        assert build_onnx(Call(lambda x: nest(x + 1)), torch.ones(1))(torch.ones(1)) == nest(2)


def places(value):
    """Each container within it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = ["", "value", "dict", "record", "namedtuple", "float64", "int", "size", "Mod", "ids", "main", "calls", "\ud800"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.just(2**70) | st.floats() | st.sampled_from(WORDS),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.sampled_from(WORDS), items, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(random=st.randoms(), value=JSON)
def test_a_manifest_with_any_change_is_served_or_refused(old, name, random, value):
    fields = json.loads(read_manifest(old.folder / name).to_json())
    every = list(places(fields))
    (holder, key), (other, other_key) = random.choices(every, k=2)
    change = random.choice(["replace", "replace", "copy", "delete"])
    holder[key] = copy.deepcopy(other[other_key]) if change == "copy" else value
    if change == "delete":
        del holder[key]
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(TurbineError):
        for module in (iree_session, onnx_files):
            patch.setattr(module, "parse_manifest", lambda _, path: parse_manifest(json.dumps(fields), path))
        run = tte.load(old.folder / name, threads=1)
        run(np.array([1]))
        run(torch.tensor([1, 2]))
        run.reset()


@settings(max_examples=200)
@given(st.text('{}[]",:\\0123456789version', max_size=40) | JSON.map(json.dumps))
def test_text_that_is_no_manifest_is_refused(text):
    with pytest.raises(ArtifactError):
        parse_manifest(text, "m.vmfb")

"""Runs the code blocks of each page in order, in one folder and one namespace, and follows the links."""

import itertools
import re
import subprocess
import sys

import pytest
import torch

from tests.documents import PAGES, ROOT, blocks_of, shell

_HUB_MODEL = re.compile(r"(sentence-transformers|HuggingFaceTB|google-bert|openai-community)/")
_INSTALLS = re.compile(r"pip (install|wheel)|make (demo|test)")  # test_packaging.py runs these
_TAKES_HOURS = re.compile(r'python -m ((?:benchmarks|tests\.sweeps)[\w.]*)(.*)|make bench(?: ARGS="(.*?)")?')


def is_slow(block):
    return bool(_HUB_MODEL.search(block.text)) and not _TAKES_HOURS.search(block.text)


# Runs each module until it has read its command line. Their imports change global settings, so it is a process apart.
CHECK_OPTIONS = """
import argparse, runpy, shlex, sys, unittest.mock

for peer in ("gguf", "llama_cpp", "openvino"):  # of the `bench` extra, which the tests do not install
    sys.modules[peer] = unittest.mock.MagicMock(__spec__=None)

class Accepted(Exception):
    pass

def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
    parse(parser)
    raise Accepted

argparse.ArgumentParser.parse_args = parse_and_stop
for line in sys.stdin:
    sys.argv = shlex.split(line, comments=True)
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except Accepted:
        print(line, end="")
"""


def test_the_options_of_commands_that_take_hours():
    lines = [line for page in PAGES for block in blocks_of(page) if block.language == "sh" for line in block.lines]
    found = filter(None, map(_TAKES_HOURS.search, lines))
    commands = "".join(f"{each[1] or 'benchmarks'} {each[2] or each[3] or ''}\n" for each in found)
    checked = subprocess.check_output([sys.executable, "-c", CHECK_OPTIONS], input=commands, cwd=ROOT, text=True)
    assert checked == commands != ""


def run(blocks, folder):
    namespace = {"__name__": "__main__"}
    for block in blocks:
        assert block.language in ("python", "sh", "text", ""), block.text
        if block.language == "python":
            if ".cuda()" in block.text and not torch.cuda.is_available():
                continue
            if named := re.match(r"# (\w+\.py)\n", block.text):
                (folder / named[1]).write_text(block.text)
            with torch.enable_grad():
                exec(compile(block.text, "<docs>", "exec"), namespace)
        elif block.language == "sh" and not _INSTALLS.search(block.text):
            shell("\n".join(line for line in block.lines if not _TAKES_HOURS.search(line)), folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TURBINE_TE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def quick_blocks(page):
    return list(itertools.takewhile(lambda block: not is_slow(block), blocks_of(page)))


@pytest.mark.parametrize("page", [page for page in PAGES if quick_blocks(page)])
def test_a_page(page, folder):
    run(quick_blocks(page), folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if quick_blocks(page) != blocks_of(page)])
def test_a_page_with_models_from_the_hub(page, folder):
    run(blocks_of(page), folder)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(
        re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    )

"""Runs the code blocks of each page in order, in one folder and one namespace, and follows the links."""

import argparse
import itertools
import re
import runpy
import shlex
import sys

import pytest
import torch

from tests.documents import PAGES, ROOT, blocks_of, shell

_HUB_MODEL = re.compile(r"(sentence-transformers|HuggingFaceTB|google-bert|openai-community)/")
_INSTALLS = re.compile(r"pip (install|wheel)|make (demo|test)")  # test_packaging.py runs these
_TAKES_HOURS = re.compile(r'python -m ((?:benchmarks|tests\.sweeps)[\w.]*)(.*)|make bench ARGS="(.*?)"')


def is_slow(block):
    return bool(_HUB_MODEL.search(block.text)) and not _TAKES_HOURS.search(block.text)


def check_options(command):
    """Runs a benchmark until it has read its command line."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        parse(parser, *args)
        raise SystemExit("accepted")

    module, options = command[1] or "benchmarks", shlex.split(command[2] or command[3] or "", comments=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="accepted"):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", [module, *options])
        runpy.run_module(module, run_name="__main__")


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
        elif block.language == "sh" and _TAKES_HOURS.search(block.text):
            for line in block.lines:
                check_options(_TAKES_HOURS.search(line))
        elif block.language == "sh" and not _INSTALLS.search(block.text):
            shell(block.text, folder)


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

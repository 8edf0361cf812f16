"""Every flag, script, link and message that the docs name exists."""

import re
import runpy
from dataclasses import fields
from functools import cache
from importlib import import_module

import pytest
from launching import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {file.name: file for folder in ("scripts", "examples") for file in (ROOT / folder).glob("*.py")}
FLAG = r"(?<![\w-])--[a-z][\w-]*"
LAUNCHERS_FLAGS = """config-file num-processes num-machines machine-rank main-process-ip multi-gpu dynamo-backend
nproc-per-node gpus-per-node help help-all"""
WITHOUT_FLAGS = {"compare_runs.py", "template.py", "smoke_triplane.py"}  # shown with no flag after the name

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def dashed(flag):
    return flag.lstrip("-").replace("_", "-")


def quoted_flags(*files):
    return {dashed(flag) for file in files for flag in re.findall(rf'"({FLAG})"', file.read_text())}


@cache
def flags_of(script):
    options = runpy.run_path(str(SCRIPTS[script])).get("Options")
    specs = fields(options) if options else ()
    names = {dashed(name) for spec in specs for name in (spec.name, *spec.metadata.get("aliases", ()))}
    negations = {f"no-{dashed(spec.name)}" for spec in specs if spec.default is True or spec.name == "tf32"}
    return names | negations | {"config"} if options else quoted_flags(SCRIPTS[script])


def test_each_command_has_only_its_scripts_own_flags():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"(?:scripts|examples)/(\w+\.py) +(-[^`\n]*)", text)
    assert {script for script, _ in commands} >= {file.name for file in ROOT.glob("scripts/*.py")} - WITHOUT_FLAGS
    for script, words in commands:
        used = set(map(dashed, re.findall(FLAG, words)))
        assert used - flags_of(script) == set(), f"{script} {words}"


@each_page
def test_each_flag_belongs_to_some_program(page):
    tools = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("trainkit/*/__main__.py"), ROOT / "trainkit/launch/parsing.py"]
    known = {*LAUNCHERS_FLAGS.split(), *quoted_flags(*tools)}.union(*map(flags_of, SCRIPTS))
    known |= {dashed(spec.name) for spec in fields(import_module("trainkit.data.__main__").Options)}
    known |= set(re.findall(r"^\+ +(\w+): \w+ = tk\.option", page.read_text(), re.MULTILINE))  # which the page adds
    assert {dashed(flag) for flag in re.findall(FLAG, page.read_text())} - known == set()


@each_page
def test_each_file_of_the_project_exists(page):
    paths = re.findall(r"\b(?:scripts|examples|tests|accelerate_configs|trainkit)/[\w/]+\.\w+", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
    names = set(re.findall(r"`(\w+\.py)\b", page.read_text())) - {"models.py", "mine.py"}  # a user's own
    folders = ("scripts", "examples", "tests", "trainkit", "models")
    assert names - {file.name for folder in folders for file in (ROOT / folder).rglob("*.py")} == set()


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link


def test_each_listed_message_is_in_the_code():
    source = "".join(file.read_text() for file in [*SCRIPTS.values(), *(ROOT / "trainkit").rglob("*.py")])
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    assert messages and [message for message in messages if message not in source] == []

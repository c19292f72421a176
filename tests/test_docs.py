"""The docs against the code: docstrings, links, flags, options and examples."""

import contextlib
import inspect
import io
import re
import runpy
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch

from embedline import pipelines
from embedline.cli import main
from embedline.pipelines.core.options import LOOP_OPTIONS
from tests.support.commands import ROOT, TORCHRUN, forked, python
from tools import build_api_reference as reference

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
MANUAL = [ROOT / "README.md"] + [
    page for page in PAGES if page.parent == DOCS and page.stem not in ("api", "architecture")
]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return CODE_BLOCK.sub("", read(page))


def table_rows(text, heading):
    """Return the cells of each row, in all tables whose first column has this heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row[2:-2].split(" | ") for table in tables for row in table.splitlines()]


# The API reference


def test_the_api_reference_is_up_to_date():
    assert read(reference.PAGE) == reference.build(), "Run `make docs`."


def docstring_problems(entry):
    if not entry.docstring:
        return ["has no docstring"]
    named = {"Args": set(), "Attributes": set()}
    for title, text in reference.sections(entry.docstring):
        if title in named:
            named[title] |= set(re.findall(r"\b[a-zA-Z]\w*", " ".join(reference.items(text))))
    taken = {each.name for each in reference.parameters(entry.value) or ()}
    missing, unknown = taken - named["Args"] - named["Attributes"], named["Args"] - taken
    return [f"does not name {name}" for name in sorted(missing)] + [
        f"names {name}, which it does not take" for name in sorted(unknown)
    ]


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_every_public_docstring_names_each_argument(package):
    entries = list(reference.public_names(package))
    problems = [
        f"{each.name} {problem}" for each in entries for problem in docstring_problems(each)
    ]
    assert entries and not problems, "\n".join(problems)


def test_a_docstring_that_misnames_an_argument_is_found():
    docstring = "Uses b.\n\nArgs:\n    a: Comes before\n        b: the next.\n    c: Is gone."
    entry = reference.PublicName("f", lambda a, b: None, docstring)
    assert docstring_problems(entry) == ["does not name b", "names c, which it does not take"]


# Links


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", read(ROOT / "README.md")))
    assert linked == {page.name for page in DOCS.glob("*.md")}


# Flags and options


def flags_in_help(text):
    lines = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return set(FLAG.findall(" ".join(lines))) - {"--help"}


def flags_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit):
        main([*command, "--help"])
    return flags_in_help(output.getvalue())


def documented_flags(text):
    return {flag for row in table_rows(text, "Flag") for flag in FLAG.findall(row[0])}


@pytest.mark.parametrize(
    ("command", "page", "heading"),
    [
        ("train", "train.md", "Flags"),
        ("predict", "train.md", "Predict"),
        ("export", "serving.md", "Export"),
        ("recommend", "sequences.md", "Recommend"),
        ("bench", "benchmark.md", "Flags"),
    ],
)
def test_a_commands_flags_are_those_in_its_tables(command, page, heading):
    section = read(DOCS / page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert documented_flags(section) == flags_of(command)


@pytest.mark.slow
def test_the_gpu_checks_flags_are_those_in_its_table():
    text = python("bench/gpu_check.py", "--help", NO_COLOR="1").stdout
    assert documented_flags(read(DOCS / "gpu.md")) == flags_in_help(text)


def test_every_flag_that_a_page_mentions_exists():
    known = flags_of() | flags_of("train") | flags_of("predict") | flags_of("bench")
    known |= flags_of("export") | flags_of("recommend") | documented_flags(read(DOCS / "gpu.md"))
    known |= {"--no-deps", "--nproc-per-node", "--standalone"}  # of pip and torchrun
    mentioned = {(page.name, flag) for page in MANUAL for flag in FLAG.findall(read(page))}
    assert {(page, flag) for page, flag in mentioned if flag not in known} == set()


def test_the_pipelines_options_and_defaults_are_those_in_the_tables():
    rows = [row for page in MANUAL for row in table_rows(read(page), "Option")]
    documented = sorted((name.strip("`"), default.strip("`")) for name, default, _ in rows)
    # docs/migration.md has TorchRec's own arguments, which test_interface.py checks.
    torchrecs = "custom_model_fwd", "dmp_collection_sync_interval_batches"
    classes = [getattr(pipelines, name) for name in pipelines.__all__]
    keywords = {
        (each.name, repr(each.default).replace("'", '"'))
        for kind in classes
        if pipelines.TrainPipeline in kind.__mro__[1:]
        for each in inspect.signature(kind.__init__).parameters.values()
        if each.kind is each.KEYWORD_ONLY and each.name not in torchrecs
    }
    assert documented == sorted(keywords) and len(keywords) >= len(LOOP_OPTIONS)


# Examples

TINY_BENCHMARK = "--rows=50 --tables=2 --batch-size=16 --steps=2 --warmup=1 --rounds=1 --no-peers"
PRINTED = {
    "README.md": r"^0\.\d+$",
    "benchmark.md": r"TrainPipelineSparseDist .* ok$",
    "custom-modules.md": r"items \(call 1, train\): pipelined from batch\['item'\]",
    "data.md": r"user_id",
    "getting-started.md": r"(?s)valid loss 0\.\d+.*pipelined from.*bottleneck: ",
    "heads.md": r"rmse.*mae",
    "micro-batches.md": r"Size\(\[256\]\)",
    "migration.md": r"pipelined from batch\.sparse_features",
    "models.md": r"Size\(\[64\]\)",
    "pipelines.md": r"epochs=2, .*steps=20",
    "ranks.md": r"Rank 0 ran out after 10 batches",
    "sequences.md": r"test of epoch \d+: HR@10 (1|0\.9)",
    "serving.md": r"^\[0\.\d+ +0\.\d+ *\]$",
    "staged.md": r"pipelined from batch\.sparse_features",
    "step.md": r"^2$",
    "tables.md": r"Size\(\[2, 16\]\)",
}
"""What an example must print, where its page says so."""
WRITTEN = {
    "checkpoints.md": "run/checkpoint.json",
    "getting-started.md": "checkpoint/checkpoint.json",
    "sequences.md": "recommendations.csv",
    "train.md": "scores.csv",
}
SLOW = ["benchmark", "checkpoints", "getting-started", "migration", "ranks", "train"]
WITHOUT_EXAMPLE = ["glossary.md", "results.md"]
"""The command in results.md measures at full size. The benchmark's own page runs a tiny one."""


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if line.startswith("embedline bench"):  # in a fork, its workers need not import torch
        print(forked("-m", "embedline.cli", *arguments, *TINY_BENCHMARK.split(), cwd=".").stdout)
    elif program == "embedline":
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        assert status == 0, line
    elif program == "python":
        with mock.patch.object(sys, "argv", arguments):
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    elif program == "make":  # these build an environment or need a GPU, so make only plans them
        subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
    else:  # test_packaging.py builds and runs what this installs
        assert line == "pip install ."


def run_python(code, namespace, folder):
    if "init_process_group" not in code:
        return exec(code, namespace)
    # A process group must not outlive the example. One without a store of its own needs torchrun.
    (folder / "example.py").write_text(code)
    launcher = [] if "store=" in code else TORCHRUN
    print(forked(*launcher, "example.py", cwd=folder).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in MANUAL
        if page.name not in WITHOUT_EXAMPLE
    ],
)
def test_the_leading_example_runs(page, tmp_path, monkeypatch, capsys):
    """That is all code before the second heading, or in the first walk all code."""
    monkeypatch.chdir(tmp_path)
    text = read(page) if page.name == "getting-started.md" else read(page).split("\n## ")[0]
    blocks, namespace = CODE_BLOCK.findall(text), {"__name__": "__main__"}
    assert blocks, "Lead the page with an example."
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for language, code in blocks:
            if language == "python":
                run_python(code, namespace, tmp_path)
            else:
                for line in code.splitlines():
                    run_command(line)
    output = capsys.readouterr().out
    if page.name in PRINTED:
        assert re.search(PRINTED[page.name], output, re.MULTILINE), output
    if page.name in WRITTEN:
        assert (tmp_path / WRITTEN[page.name]).exists()

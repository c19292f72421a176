"""The page, the trace, the comparison and the sweep."""

import copy
import json
from html.parser import HTMLParser

import pytest

from embedline.bench import command
from embedline.bench.modes import sweep
from embedline.bench.reporting import comparison, page, report
from embedline.bench.settings import BenchError, Settings
from embedline.cli import main
from tests.bench.test_command import SCRIPT, TINY
from tests.support.commands import forked

pytestmark = pytest.mark.slow  # they share one run of the benchmark on two ranks
FLAGS = *TINY, "--tables=2", "--ranks=2", "--own-stack", "--pipelines=sparse-dist"
WHOLE = "TrainPipelineSparseDist (our DLRM)"
SPLIT = "TrainPipelineSparseDist (our DLRM, 2 micro-batches)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    outputs = [f"--{flag}={folder / flag}" for flag in ("json", "report", "trace")]
    forked(SCRIPT, *FLAGS, "--micro-batches=2", *outputs)
    return folder


@pytest.fixture
def result(folder):
    return json.loads((folder / "json").read_text())


def row_of(result, name=WHOLE):
    return next(row for row in result["results"] if row["name"] == name)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_micro_batches_get_a_row_that_matches(result):
    row = row_of(result, SPLIT)
    assert result["ok"] and row["loss_matches"] and len(row["speed_against_unsplit"]) == 3
    assert result["fastest_peer"] == "torchrec.TrainPipelineSparseDist"
    assert "exchange" in {stage["lane"] for stage in row["stages"]}
    assert 0 < row["overlap"]["perfect_ms"] <= row["overlap"]["step_ms"]


def test_the_page_shows_every_row_and_fetches_nothing(folder, result):
    html = (folder / "report").read_text()
    found = Parsed(html)
    for row in result["results"]:
        assert row["name"] in found.text and f"{row['runtime_median_ms']:.1f} ms" in found.text
    assert "Distance from perfect overlap" in found.text and 'title="send_embeddings, ' in html
    assert not found.attributes & {"src", "href"} and "url(" not in html


def test_the_users_names_stay_text(result):
    name = '"><script onload=x>&lt;'
    result["settings"].update(name=name, model=name, data=name)
    result["results"][-1].update(name=name, error=name)
    row = row_of(result)
    row["calls"][0].update(module=name, reason=name)
    result.update(data_rows=1, comparison=comparison.compare(result, result))
    spans = [[[name, "main", 0, 0.0, 1.0]]]
    found = Parsed(page.render(result, {WHOLE: spans, SPLIT: spans}))
    assert "script" not in found.tags and "onload" not in found.attributes
    assert found.text.count(name) == 8


def test_the_trace_has_each_lane_of_each_rank_in_order(folder):
    events = json.loads((folder / "trace").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == [f"{row}, rank {rank}" for row in (WHOLE, SPLIT) for rank in (0, 1)]
    ends = {event["tid"]: 0 for event in events if event["name"] == "thread_name"}
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda e: e["ts"])
    assert {"load", "forward", "return_gradients"} <= {span["name"] for span in spans}
    for span in spans:  # Perfetto drops a slice that overlaps another on its thread
        assert span["ts"] + 1 >= ends[span["tid"]]
        ends[span["tid"]] = span["ts"] + span["dur"]


@pytest.mark.parametrize(
    ("change", "regressions"),
    [
        ({"speedup": 1.85, "speedup_range": [1.8, 1.86]}, []),
        ({"speedup": 1.5, "speedup_range": [1.4, 1.95]}, []),
        ({"speedup": 1.5, "speedup_range": [1.4, 1.6]}, ["slower"]),
        (
            {"speedup": 1.5, "speedup_range": [1, 3], "intervals": {"speedup": [1.4, 1.6]}},
            ["slower"],
        ),
        ({"round_mean_ms": [1e6]}, []),  # TorchRec slowed down as much
        ({"memory_p90_bytes": 54 << 20}, []),
        ({"memory_p90_bytes": 60 << 20}, ["more memory"]),
        ({"error": "broken"}, ["it fails"]),
    ],
)
def test_a_regression_is_a_change_beyond_the_noise(result, change, regressions):
    row_of(result).update(speedup=2, speedup_range=[1.9, 2.1], memory_p90_bytes=50 << 20)
    row_of(new := copy.deepcopy(result)).update(change)
    found = comparison.compare(result, new)
    assert [each for row in found for each in row["regressions"]] == regressions
    assert ("REGRESSION" in comparison.render(found)) == bool(regressions)


def test_without_a_peer_the_times_are_compared(result):
    result["baseline"], row_of(result)["round_mean_ms"] = "plain loop", [10, 11]
    row_of(new := copy.deepcopy(result))["round_mean_ms"] = [20, 22]
    assert [r["name"] for r in comparison.compare(result, new) if r["regressions"]] == [WHOLE]


def test_a_comparison_of_no_row_is_an_error(folder, result, monkeypatch, capsys):
    result["comparison"] = comparison.compare({**result, "results": []}, result)
    monkeypatch.setattr(command, "_measure", lambda arguments: (result, "", {}))
    assert main(["bench", "--compare", str(folder / "json")]) == 2
    assert "none of this run's rows" in capsys.readouterr().err


def test_the_command_fails_on_a_regression_against_an_early_report(result, tmp_path):
    row_of(result).update(speedup=1e6, speedup_range=[1e6, 1e6])
    result["format_version"] = 1
    del result["fastest_peer"], result["settings"]["wrap"], result["settings"]["micro_batches"]
    del result["timing"], result["machine"], result["work"], result["settings"]["autocast"]
    for row in result["results"]:
        for key in ("micro_batches", "overlap", "stages", "speed_against_fastest_peer", "autocast"):
            row.pop(key, None)
        del row["memory_reserved_bytes"]
    (tmp_path / "old.json").write_text(json.dumps(result))
    said = forked(SCRIPT, *FLAGS, "--compare", tmp_path / "old.json", status=1).stdout
    assert "REGRESSION: slower" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: old.update(format_version=3), "Upgrade"),
        (lambda old: old.pop("results"), "no report of the pipelines"),
        (lambda old: old["settings"]["workload"].update(rows=7), "measured with rows=7"),
        (lambda old: old["settings"].update(autocast=True), "measured with autocast=True"),
    ],
)
def test_a_report_of_something_else_is_refused(result, tmp_path, change, message):
    settings = Settings.from_json(result["settings"])
    change(result)
    (tmp_path / "old.json").write_text(json.dumps(result))
    with pytest.raises(BenchError, match=message):
        comparison.load(tmp_path / "old.json", settings)


def test_a_sweep_has_a_column_for_each_value():
    flags = "--model=dlrm", "--no-peers", "--pipelines=base", "--sweep=tables=1,2", "--json"
    result = json.loads(forked(SCRIPT, *TINY, *flags).stdout)
    assert [each["settings"]["workload"]["tables"] for each in result["reports"]] == [1, 2]
    cells = sweep.render(result).splitlines()[5].split(" | ")
    for cell, each in zip(cells[1:], result["reports"], strict=True):
        assert report.mib(each["results"][1]["memory_p90_bytes"]) in cell

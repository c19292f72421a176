"""Logs of events: their histories, and the batches made of those."""

import collections
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from embedline.models.sequences.batch import bags_by_key
from embedline.readers import DataError, EventBatches, Events, open_events
from embedline.readers.events import scratch


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scratch, "EVENTS_AT_ONCE", 23)


def log(rows=300, users=25, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": [f"u{int(users * x**3)}" for x in random.random(rows)],
            "item": [f"i{n}" for n in random.integers(40, size=rows)],
            "time": random.integers(-20, 20, size=rows),  # with ties
        }
    )


def histories(events):
    items = np.array(events.item_ids.to_pylist())
    users = enumerate(events.user_ids.to_pylist())
    return {user: items[events.read([at])].tolist() for at, user in users}


def by_pandas(table):
    table = table.sort_values("time", kind="stable") if "time" in table else table
    return table.groupby("user")["item"].agg(list).to_dict()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "jsonl"])
@pytest.mark.parametrize("columns", [["time", "item", "user"], ["user", "item"]], ids=str)
def test_histories_are_in_time_order_and_else_in_the_rows(suffix, columns, tmp_path):
    table, paths = log()[columns], [tmp_path / f"{n}.{suffix}" for n in range(2)]
    for path, part in zip(paths, (table[:100], table[100:]), strict=True):
        if suffix == "jsonl":
            part.to_json(path, orient="records", lines=True)
        else:
            (part.to_parquet if suffix == "parquet" else part.to_csv)(path, index=False)
    assert histories(open_events(paths)) == by_pandas(table)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-01-02", "2024-01-01T23:00:00", "2024-01-10"],
        ["9", "-1.5", "10"],
        [1_700_000_000_000_000_002, 1_700_000_000_000_000_001, 1_700_000_000_000_000_003],
        pd.to_datetime(["2024-01-02", "1960-01-01", "2024-01-10"]),
    ],
    ids=["iso", "numbers", "nanoseconds", "typed"],
)
def test_times_are_ordered_by_value(times):
    events = open_events({"user": ["u"] * 3, "item": ["b", "a", "c"], "time": times})
    assert histories(events) == {"u": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("userId,movieId,rating,timestamp\n1,2,3,4\n", ("userid", "movieid", "timestamp")),
        ("SKU;Date;Customer ID\na;2024-01-01;b\n", ("customer id", "sku", "date")),
        ("CustomerID,sku,InvoiceDate\n1,2,3\n", ("customerid", "sku", "invoicedate")),
        ("user,item,date,timestamp_ms\n1,2,3,4\n", ("user", "item", "timestamp_ms")),
        ("session_id,user_id,item_id\n1,2,3\n", ("user_id", "item_id", None)),
    ],
)
def test_roles_are_found_by_name(text, columns, tmp_path):
    (path := tmp_path / "log.csv").write_text(text)
    assert open_events(path).columns[:3] == columns


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "not clear which column is the user. Pass --user"),
        ("user,movie,book\n1,2,3\n", "Pass --item with one of movie, book"),
        ("user,item,time\n1,2,3\n1,2,soon\n", r"line 3.*time"),
        ("user,item,time\n1,2,3\n1,2,\n", r"line 3.*time"),
        ("user,item,date,time\n1,2,3,4\n", "Pass --time with one of date, time"),
        ("user,item\n1,\n", "no row with both"),
    ],
)
def test_a_bad_log_is_refused(text, message, tmp_path):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        open_events(path)


def test_ids_keep_their_spelling_and_rows_without_one_are_counted(tmp_path):
    (path := tmp_path / "log.csv").write_text("user,item\nauth0|7,007\n,1\nauth0|7,7\nb,\n")
    assert histories(events := open_events(path)) == {"auth0|7": ["007", "7"]}
    assert "2 rows lack a user or an item" in str(events)


@pytest.mark.usefixtures("small_blocks")
def test_histories_go_on_after_earlier_ones_and_survive_a_save(tmp_path):
    first, second = (log(seed=seed, users=20 + seed * 9)[["user", "item"]] for seed in (0, 1))
    whole = pd.concat([first, second])
    open_events(first).save(tmp_path / "saved")
    earlier = Events.load(tmp_path / "saved")
    assert histories(earlier) == by_pandas(first)
    for table in (second, whole):  # the second repeats the earlier events
        later = open_events(table, after=earlier)
        assert histories(later) == by_pandas(whole)
        assert later.item_ids[: len(earlier.item_ids)] == earlier.item_ids
    assert histories(open_events(second, like=earlier)) == by_pandas(second)
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:-9])
    with pytest.raises(DataError, match="is damaged"):
        Events.load(tmp_path / "saved")


@pytest.mark.usefixtures("small_blocks")
def test_a_sliding_window_adds_only_its_new_events(tmp_path):
    table = pd.concat([log(), log()[:80]]).sort_values("time", kind="stable")  # some come twice
    open_events(table[:250]).save(tmp_path / "saved")
    later = open_events(table[table.time >= 0], after=Events.load(tmp_path / "saved"))
    assert histories(later) == by_pandas(table) and later.new_lengths.sum() == len(table) - 250
    assert "are in the earlier files too" in str(later) and "older" not in str(later)


@pytest.mark.parametrize("times", [None, [5, 6], [0, 6]], ids=str)
def test_a_return_to_an_item_is_a_new_event(times):
    earlier = open_events({"user": ["u", "v"], "item": ["a", "b"], "time": [1, 1]})
    table = {"user": ["u", "u"], "item": ["a", "c"], **({"time": times} if times else {})}
    assert histories(later := open_events(table, after=earlier)) == {"u": [*"aac"], "v": ["b"]}
    assert ("1 events are older" in str(later)) == (times == [0, 6])


def test_a_time_under_another_name_is_not_passed_over_in_silence():
    table = {"user": ["u"], "item": ["a"], "watched_on": [1]}
    assert "if one of watched_on is the time" in str(open_events(table))
    with pytest.raises(DataError, match="Rename watched_on"):
        open_events(table, like=open_events(log()))


@pytest.mark.parametrize("first", ["2,1", "1,50", "5,2", "1,1", "1,2", "0,0"])
def test_columns_numbers_are_no_header(first, tmp_path):
    rows = [first, *(f"{n // 3 + 7},{n * 37 % 500}" for n in range(90))]
    (path := tmp_path / "pairs.csv").write_text("\n".join(rows) + "\n")
    expected = by_pandas(pd.read_csv(path, names=["user", "item"], dtype=str))
    assert histories(events := open_events(path, user="1", item="2")) == expected
    assert histories(open_events(path, like=events)) == expected


@pytest.mark.parametrize("seed", [None, 0])
def test_a_split_loses_no_event(seed):
    whole = histories(events := open_events(log()))
    rest, apart = map(histories, events.split(2, seed=seed))
    for user, items in whole.items():
        assert len(apart[user]) == min(2, len(items))
        assert sorted(rest[user] + apart[user]) == sorted(items)
    assert (whole == {user: rest[user] + apart[user] for user in whole}) == (seed is None)


@pytest.mark.slow
def test_memory_does_not_follow_the_events(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "EVENTS_AT_ONCE", 5000)
    log(20_000, 2000).to_parquet(path := tmp_path / "log.parquet")
    peaks = []
    for copies in (1, 5, 20):
        paths = [tmp_path / f"{copies}-{n}.parquet" for n in range(copies)]
        for each in paths:
            each.write_bytes(path.read_bytes())
        tracemalloc.start()
        assert open_events(paths).rows == copies * 20_000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 15 * 20_000 * 8  # one int64 for each further event


def listed(batch):
    parts = [ids.split(lengths.tolist()) for ids, lengths in bags_by_key(batch.ids).values()]
    return [(history.tolist(), target.tolist()) for history, target in zip(*parts, strict=True)]


def test_next_item_has_each_event_after_a_users_first_as_a_target_once():
    events = open_events(log())
    loader, pairs = EventBatches(events, 4, max_length=5), collections.Counter()
    for batch in loader:
        assert sum(w * len(t) for w, (_, t) in zip(batch.weights, listed(batch), strict=True)) == (
            pytest.approx(1)
        )
        for history, targets in listed(batch):
            assert history[1:] == targets[:-1] and 0 < len(history) <= 5
            pairs.update(zip(history, targets, strict=True))
    own = [events.read([user]).tolist() for user in range(len(events.lengths))]
    assert pairs == collections.Counter(p for e in own for p in itertools.pairwise(e))
    assert pairs.total() == loader.rows


@pytest.mark.parametrize("max_length", [2, 3, 7])
def test_retrieval_draws_other_histories_from_all_events_in_each_epoch(max_length):
    events = open_events(log())
    loader = EventBatches(events, 4, task="retrieval", max_length=max_length)
    epochs = [[each for batch in loader for each in listed(batch)] for _ in range(2)]
    assert sorted(epochs[0]) != sorted(epochs[1])
    assert all(history and targets for history, targets in epochs[0])
    seen = sorted(item for history, targets in epochs[0] for item in history + targets)
    assert seen == sorted(events.read(np.flatnonzero(events.lengths > 1)))


@pytest.mark.parametrize("task", ["next-item", "retrieval"])
def test_a_step_is_the_same_on_any_number_of_ranks_and_after_resuming(task):
    events, options = open_events(log()), {"task": task, "max_length": 6}
    whole = [(batch.seed, sorted(listed(batch))) for batch in EventBatches(events, 6, **options)]
    ranks = [EventBatches(events, 2, **options, rank=rank, ranks=3) for rank in range(3)]
    steps = zip(*ranks, strict=True)
    assert [(s[2].seed, sorted(e for batch in s for e in listed(batch))) for s in steps] == whole
    next(iter(first := EventBatches(events, 6, **options)))
    (second := EventBatches(events, 6, **options)).load_state_dict(first.state_dict())
    assert [(batch.seed, sorted(listed(batch))) for batch in second] == whole[1:]
    with pytest.raises(ValueError, match="Make the loader as it was"):
        ranks[0].load_state_dict(first.state_dict())

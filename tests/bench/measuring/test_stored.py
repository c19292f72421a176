"""A report's keys are its format, whatever the fields behind them are called."""

import json
from dataclasses import dataclass, fields, replace

from embedline.bench.measuring import stored
from embedline.bench.settings import Settings, Workload
from embedline.models import CacheStats
from embedline.pipelines import CallReport
from tests.bench.measuring.test_measuring import SETTINGS

SETTINGS_KEYS = """name workload model data device pipelines peers compare_freeing accelerate
prefetch_batches table_dir threads steps memory_steps rounds seed soak wrap own_stack compile
micro_batches embedding_bag autocast compare_autocast time_limit precision"""
WORKLOAD_KEYS = """ranks rows dim batch_size ids_per_bag top_mlp tables link_gbit loader_wait
on_the_fly placement cache_fraction files warmup"""


def test_every_setting_reaches_the_ranks_under_its_own_key():
    workload = Workload(*((field.name,) for field in fields(Workload)))
    settings = replace(Settings(*((field.name,) for field in fields(Settings))), workload=workload)
    values = settings.to_json()
    assert Settings.from_json(values) == settings
    assert list(values) == SETTINGS_KEYS.split()
    assert list(values["workload"]) == WORKLOAD_KEYS.split()


def test_settings_survive_json():
    text = json.dumps(SETTINGS.to_json())
    assert Settings.from_json(json.loads(text)) == SETTINGS


def test_settings_from_before_a_flag_existed_open():
    values = SETTINGS.to_json()
    for key in ("embedding_bag", "autocast", "compare_autocast", "time_limit", "precision"):
        del values[key]
    assert Settings.from_json(values) == SETTINGS


def test_a_new_field_changes_no_call():
    @dataclass(frozen=True)
    class Later(CallReport):
        added: int = 0

    assert stored.call_to_json(Later("tables", 1, "train", ("lookup",), "batch.ids", "why", 2)) == {
        "module": "tables", "occurrence": 1, "mode": "train", "ahead": ["lookup"],
        "input": "batch.ids", "reason": "why", "fallbacks": 2,
    }  # fmt: skip


def test_caches_are_summed():
    caches = [CacheStats(1, 2, 3, 4, 5), CacheStats(10, 20, 30, 40, 50)]
    assert stored.cache_totals_to_json(caches) == {
        "capacity_rows": 11, "hits": 22, "misses": 33, "bytes_read": 44, "bytes_written": 55,
    }  # fmt: skip

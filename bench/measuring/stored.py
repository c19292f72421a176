"""A row's facts as JSON. Each key is spelled out, so that renaming a field changes no report."""

from collections.abc import Sequence
from typing import Any

from ...models import CacheStats
from ...pipelines import CallReport
from ..training.contenders import Contender


def contender_to_json(contender: Contender) -> dict[str, Any]:
    return {
        "name": contender.name,
        "source": contender.source,
        "pipeline": contender.pipeline,
        "free_tensors": contender.free_tensors,
        "variant": contender.variant,
        "micro_batches": contender.micro_batches,
        "autocast": contender.autocast,
        "balanced": contender.balanced,
    }


def call_to_json(call: CallReport) -> dict[str, Any]:
    return {
        "module": call.module,
        "occurrence": call.occurrence,
        "mode": call.mode,
        "ahead": list(call.ahead),
        "input": call.input,
        "reason": call.reason,
        "fallbacks": call.fallbacks,
    }


def cache_totals_to_json(caches: Sequence[CacheStats]) -> dict[str, int]:
    return {
        "capacity_rows": sum(cache.capacity_rows for cache in caches),
        "hits": sum(cache.hits for cache in caches),
        "misses": sum(cache.misses for cache in caches),
        "bytes_read": sum(cache.bytes_read for cache in caches),
        "bytes_written": sum(cache.bytes_written for cache in caches),
    }

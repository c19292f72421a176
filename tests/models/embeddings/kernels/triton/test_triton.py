"""What only the compiler or a huge table can show. `test_on_gpu.py` checks the kernels' results."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from embedline.models import TableOptimizer
from embedline.models.embeddings.config import TableShape
from embedline.models.embeddings.kernels.layout import Feature, single_bags
from embedline.models.embeddings.optimizers import UPDATE_RULES
from embedline.models.embeddings.storage.growing.reserved import reserve
from tests.support.commands import python

pytestmark = pytest.mark.triton
pytest.importorskip("triton")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    script, widths = Path(__file__).with_name("compile_all.py"), "128,10"  # usual, and odd
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("jit"))}
    return json.loads(python(script, "80,90", widths, timeout=380, **environment).stdout)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_variant_compiles_with_no_spill_and_for_any_batch_size(architecture, reports):
    report = reports[architecture]
    variants = report["variants"]
    assert {each.get("RULE") for each in variants} > set(UPDATE_RULES)
    assert [each for each in variants if each["STACK"] or each["LOCAL"] or each["atomics"]] == []
    assert report["recompiled"] == []
    # More loads of 16 bytes than the gradient's four: the rows move that way too.
    usual = [v for v in variants if v.get("DIM") == 128 and v["kernel"] != "_finish_runs"]
    of_rows = [v for v in usual if "IS_BACKWARD" in v or v.get("RULE") in UPDATE_RULES]
    assert len(of_rows) == 2 + len(UPDATE_RULES) and all(v["wide_loads"] > 4 for v in of_rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for a real GPU here")
def test_a_table_of_over_four_billion_values():
    from embedline.models.embeddings.kernels.triton import backward, forward, host_ids, ids

    rows, dim, is_bad = 2**25 + 2, 128, torch.zeros(1, dtype=torch.int32)
    weight, state = (torch.from_numpy(reserve("a", (rows, dim), np.float32)) for _ in range(2))
    weight[-1] = 3
    wanted = np.array([rows - 1, 1])
    bags = single_bags([TableShape("a", rows, dim)], [Feature("a", 0)], wanted, [2])
    bags, _ = host_ids.uploaded(bags, bags.ids, weight.device)
    entries = ids.check_and_index(bags, None, is_bad)
    assert forward.pool(bags, entries.scales, [weight])[:, -1].tolist() == [3, 0]
    grad, targets = torch.tensor([[2.0], [0.0]]).expand(2, dim), [backward.Target(weight, state)]
    optimizer = TableOptimizer("adagrad", 1.0)
    backward.update_rows(ids.sort_entries(entries, is_bad), grad, [dim], targets, optimizer)
    assert (weight[wanted, -1].tolist(), state[wanted, -1].tolist()) == ([2, 0], [4, 0])

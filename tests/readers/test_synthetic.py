import pytest
import torch

from embedline.models import Table
from embedline.readers import synthetic_batches


@pytest.mark.parametrize("rows", [1, 2, 10, 1000])
def test_ids_cover_the_table_and_stay_in_it(rows):
    (batch,) = synthetic_batches([Table("a", rows, 4)], 10_000, batches=1, ids_per_bag=20)
    assert batch.sparse_features.values().unique().tolist() == list(range(rows))
    assert batch.sparse_features.lengths().tolist() == [20] * 10_000


def test_ids_follow_zipf_and_are_scattered():
    (batch,) = synthetic_batches([Table("a", 100_000, 4)], 1_000_000, batches=1)
    counts, rows = batch.sparse_features.values().bincount().sort(descending=True)
    assert counts[9] / counts[99] == pytest.approx(10**1.05, rel=0.1)
    assert rows[:10].float().std() > 10_000


def test_the_seed_alone_decides():
    def draw(seed):
        (batch,) = synthetic_batches([Table("a", 50, 4)], 8, batches=1, seed=seed)
        return [t.tolist() for t in (batch.dense_features, batch.sparse_features.values())]

    state = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(state, torch.get_rng_state())


def test_sizes_are_checked_at_the_call():
    with pytest.raises(ValueError, match="batch_size must be 1 or more"):
        synthetic_batches([Table("a", 5, 4)], 0)

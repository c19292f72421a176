"""Which tables allow a plain call."""

import numpy as np
import pytest
import torch

from embedline.models import Table
from embedline.models.embeddings.sharding.base import Parts
from embedline.models.embeddings.sharding.routes import Routes
from embedline.models.embeddings.sharding.row_wise import RowWiseSharding
from embedline.models.embeddings.sharding.table_wise import TableWiseSharding


@pytest.mark.parametrize("kind", [TableWiseSharding, RowWiseSharding])
def test_a_plain_call_needs_a_sharding_that_keeps_empty_bags(kind):
    """A rank sends whole bags, but reads the answer by `split` if another's batch is not plain."""
    sharding = kind(Table("a", rows=4, dim=2), [1])
    split = sharding.split(Parts(np.array([1, 0, 1]), np.array([2, 3]), None))
    keeps_bags = len(split.parts.lengths) == 3
    assert Routes([sharding], 2, torch.device("cpu")).can_be_plain == keeps_bags

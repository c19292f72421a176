"""A fault in the sampling would drop cases from other tests without a sign."""

from itertools import combinations, product

import pytest

from tests.support.pairwise import sample


def pairs(cases):
    return {pair for case in cases for pair in combinations(enumerate(case), 2)}


@pytest.mark.parametrize("sizes", [(3,), (2, 6), (2, 2, 6), (2, 4, 5), (2, 3, 2, 4), (4, 5, 4)])
def test_a_sample_holds_every_pair_and_repeats(sizes):
    cases = list(product(*map(range, sizes)))
    chosen = sample(cases, "seed")
    assert pairs(cases[at] for at in chosen) == pairs(cases) and chosen == sample(cases, "seed")
    assert len(chosen) <= len(cases) / 2 if len(sizes) > 2 else len(chosen) == len(cases)

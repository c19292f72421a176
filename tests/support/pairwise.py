"""The sample that a test marked `pairwise` runs in place of the full product of its parameters."""

import itertools
import random
from collections import Counter, defaultdict

_ATTEMPTS = 8


def sample(cases, seed):
    """Return the positions of few cases that hold every pair of values that any case holds."""
    values = [list(enumerate(case)) for case in cases]
    pairs = [set(itertools.combinations_with_replacement(each, 2)) for each in values]
    draw = random.Random(seed)

    def attempt():
        order = draw.sample(range(len(cases)), len(cases))
        missing, uses, chosen = set().union(*pairs), Counter(), []

        def worth(at):  # a tie goes to rare values, so that one rank and two get equal shares
            return len(pairs[at] & missing), -sum(uses[value] for value in values[at])

        while missing:
            chosen.append(best := max(order, key=worth))
            missing.difference_update(pairs[best])
            uses.update(values[best])
        return sorted(chosen)

    return min((attempt() for _ in range(_ATTEMPTS)), key=len)


def left_out(items):
    """Return pytest's items that are outside their test's sample. Its name is the seed."""
    tests, others = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("pairwise"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for name, of_test in tests.items():
        # A value need not be hashable, but all cases that have it share the one object.
        cases = [list(map(id, item.callspec.params.values())) for item in of_test]
        others |= set(of_test) - {of_test[at] for at in sample(cases, name)}
    return others

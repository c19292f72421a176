"""Write a made-up log of events: `python examples/make_events.py events.csv [USERS]`.

Each user walks along the catalogue in small steps, so the next item can be learnt.
"""

import csv
import random
import sys

ITEMS = 200


def write(path: str, users: int) -> None:
    draw, rows = random.Random(0), []
    for user in range(users):
        item, time = draw.randrange(ITEMS), draw.randrange(10**6)
        for _ in range(1 + min(int(draw.lognormvariate(2, 0.7)), 60)):
            rows.append((f"u{user}", f"i{item}", time))
            item, time = (item + draw.randint(1, 3)) % ITEMS, time + draw.randint(1, 10**4)
    draw.shuffle(rows)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("user", "item", "time"), *rows])


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 500)

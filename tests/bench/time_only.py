"""`embedline bench` without its memory pass, for the tests that read no memory figure."""

import sys
from unittest import mock

from embedline.bench.measuring import launch
from embedline.cli import main


def launch_unless_for_memory(job, count, folder, own=launch._launch):
    return {"runs": None} if folder.name == "memory" else own(job, count, folder)


if __name__ == "__main__":
    with mock.patch.object(launch, "_launch", launch_unless_for_memory):
        sys.exit(main(["bench", *sys.argv[1:]]))

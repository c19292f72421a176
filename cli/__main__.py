"""For `torchrun -m embedline.cli train ...`."""

import sys

from embedline.cli import main

if __name__ == "__main__":
    sys.exit(main())

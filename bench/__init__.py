"""The pipeline benchmark. Its interface is the command line, and `Setup` for model factories.

Start reading at `command.py`. The package uses these words:

    row, contender   One line of the report: a plain loop, or a pipeline with its options.
    peer             A row that runs one of TorchRec's pipelines.
    variant          How a row's model differs from the peers', such as "accelerated".
    subject          The model, optimizer and batches that a row trains.
    round            One turn of every row. The rows take turns, so that drift favours none.
    block            A turn of a few steps on a subject that stays built. Other turns build theirs.
    pass             All rounds that measure one thing, time or memory, in fresh processes.
"""

from .settings import Setup

__all__ = ["Setup"]

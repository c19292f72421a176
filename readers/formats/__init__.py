"""File formats: from a path to blocks of named columns.

`base.py` has the interface. A new format is a subclass of `TableFile`, or of `TypedFile` if its
columns have types, and `_open` in `choosing.py` chooses it.
"""

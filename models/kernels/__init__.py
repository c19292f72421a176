"""Numba kernels for pooled lookups and fused updates on a CPU.

Each output row and each table row is summed by one thread, in the order of the ids, so results do
not depend on the thread count. Kernels reach tables by address; `Bags` checks every id first.
"""

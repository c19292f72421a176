"""From columns to a model's inputs.

The first pass surveys the columns (`survey.py`), gives each a role (`inference.py`), and chooses
the `Encoding` from their statistics (`statistics.py`). Each epoch applies that encoding
(`encoder.py`) to get `Rows`.
"""

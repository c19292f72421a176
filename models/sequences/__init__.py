"""Models that rank all items for a history of items. Start reading at `networks.py`."""

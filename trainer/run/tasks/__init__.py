"""What `--task` decides: the data, the network and the metrics. Start reading at `base.py`."""

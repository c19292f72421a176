"""Using a trained run: in Python with `load_run`, or elsewhere after `embedline export`."""

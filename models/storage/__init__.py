"""Where a table's rows are kept: in memory, or in files, with or without a cache in front."""

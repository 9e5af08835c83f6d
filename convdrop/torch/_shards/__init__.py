"""Data-parallel training whose bits depend on the number of shards, and not on the number of processes."""

"""Records a digest of each operation, for `python -m convdrop diff`."""

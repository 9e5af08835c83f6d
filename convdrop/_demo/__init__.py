"""`python -m convdrop demo`."""

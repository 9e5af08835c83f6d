"""Prepared work: traces of primitives, and the Programs that are built from them."""

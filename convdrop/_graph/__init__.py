"""The recorded graph: values, the nodes that made them, and whether recording is on."""

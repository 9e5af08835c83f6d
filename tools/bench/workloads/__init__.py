"""What is timed: layers, operations, networks and programs."""

"""What `convert` puts into a module, and for which of its attributes."""

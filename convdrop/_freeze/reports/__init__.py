"""What `explain` and `profile` print."""

"""The measurements. A suite takes a `Run`, prints its own tables, and checks the values that it timed."""

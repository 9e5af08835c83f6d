"""Each library's way to run a workload. An engine lives in a worker's process, and returns the calls to time."""

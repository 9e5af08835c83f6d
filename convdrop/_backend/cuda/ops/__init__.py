"""The planners of gpu/ops/."""

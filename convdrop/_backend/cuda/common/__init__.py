"""What the planners share, and the twins of gpu/common/."""

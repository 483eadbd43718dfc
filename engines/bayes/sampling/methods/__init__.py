"""The sampling methods, and the mini-bucket elimination that builds their proposals."""

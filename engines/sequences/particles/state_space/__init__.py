"""Particles for continuous state-space models: their proposals, and the check of their predictions."""

"""Follows a model from its checkpoint to its binaries, and finds the first form that diverges."""

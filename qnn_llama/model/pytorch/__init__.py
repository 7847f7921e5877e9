"""Runs graphs in PyTorch, in float or with the HTP's rounding."""

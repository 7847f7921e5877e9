"""Rounds the weights, one stage of the model at a time."""

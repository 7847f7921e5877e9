"""Sizes, traffic and times, as `show`, `bench` and the HTML report give them."""

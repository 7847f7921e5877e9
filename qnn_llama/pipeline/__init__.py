"""Export and `adapt`."""

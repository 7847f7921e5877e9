"""Changes that leave the float model's function alone, and make it easier to round."""

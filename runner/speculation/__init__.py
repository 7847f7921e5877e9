"""Guesses the next tokens, for one call of the model to verify."""

"""How near a quantized model is to its checkpoint, on text and on the user's own task."""

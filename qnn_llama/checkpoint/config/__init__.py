"""From a checkpoint's settings to the decoder's features."""

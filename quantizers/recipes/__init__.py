"""What gets which width, and which algorithms run."""

"""Files of text and conversations, for calibration and for tasks: the user's, and those that ship with the project."""

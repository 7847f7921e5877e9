"""A loaded model, its conversations, and the loop that generates a reply."""

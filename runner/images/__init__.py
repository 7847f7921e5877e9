"""Cuts images into tiles, and keeps a conversation's embeddings of them."""

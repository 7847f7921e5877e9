"""Embedding models and rerankers, read as sentence-transformers reads them."""

"""Embedding and reranking. runner/native/src/embedding/ is the same in Rust."""

"""llama.cpp's GGUF files, translated to transformers' settings, tensors and tokenizer."""

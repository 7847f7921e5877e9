"""Lowers the graphs to ONNX, for ONNX Runtime's CPU provider. runner/engines/cpu.py runs the result."""

"""A product with a quantized matrix, whose codes and scales stay as the NPU has them."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qnn_llama.cpu.writer import OnnxWriter
from qnn_llama.model.quantized import Matrix

# ONNX Runtime rounds each block of inputs to 8 bits, with a scale of its own.
_BLOCK = 32
_INTEGER_ARITHMETIC = 4


def loaded_bytes(weights: int, bits: int, block: int | None = None) -> int:
    """A block gets a float32 scale and a float32 sum, 16-bit weights become float32, and 2-bit ones get 4."""
    return 4 * weights if bits == 16 else weights * max(4, bits) // 8 + 8 * weights // (block or _BLOCK)


def layout_of(matrix: Matrix) -> tuple[int, int | None]:
    """Matrices with the same can be stacked into one."""
    return matrix.bits, None if matrix.block_scales is None else matrix.block_scales.shape[1]


def product(writer: OnnxWriter, x: str, matrix: Matrix) -> str:
    """x [1, T, in] to [1, T, out]. The file has the scales' factors, which ONNX Runtime multiplies as it loads."""
    if len(parts := matrix.by_width()) > 1:
        return writer.op("Concat", *(product(writer, x, part) for part in parts), axis=-1)
    matrix = replace(parts[0], bits=max(4, parts[0].bits))
    (rows, columns), levels = matrix.codes.shape, matrix.block_scales
    block = _BLOCK if levels is None else columns // levels.shape[1]
    writer.loaded_bytes += loaded_bytes(rows * columns, matrix.bits, block)
    if matrix.bits == 16:
        real = writer.op("Cast", writer.weights(matrix.codes.T), to=TensorProto.FLOAT)
        return writer.op("MatMul", x, writer.op("Mul", real, writer.constant(matrix.scales)))
    blocks = -(-columns // block)
    scales = writer.weights(matrix.scales[:, None])
    if levels is None:
        scales = writer.op("Expand", scales, writer.constant([rows, blocks], np.int64))
    else:
        scales = writer.op("Mul", writer.op("Cast", writer.weights(levels), to=TensorProto.FLOAT), scales)
    codes = np.pad(matrix.codes, ((0, 0), (0, blocks * block - columns))).view(np.uint8)
    codes += np.uint8(1 << (matrix.bits - 1))  # they are unsigned, around the middle
    if matrix.bits == 4:
        codes = codes[:, 0::2] | (codes[:, 1::2] << np.uint8(4))
    return writer.op(
        "com.microsoft.MatMulNBits",
        x,
        writer.weights(codes.reshape(rows, blocks, -1)),
        scales,
        K=columns,
        N=rows,
        bits=matrix.bits,
        block_size=block,
        accuracy_level=_INTEGER_ARITHMETIC,
    )

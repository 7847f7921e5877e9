"""The options that ExecuTorch's QNN backend takes, serialized as it wants them."""

import logging
from functools import cache

from qnn_llama.bundle.chips import Chip

# ExecuTorch imports torchao, whose use of torch draws deprecation notices that users can't act on.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())


@cache
def backend_options(
    chip: Chip, *, half: bool, compiling: bool, share_weights: bool = False, shared_buffer: bool = False
) -> bytes:
    """For compiling graphs, or for loading a finished binary. `half` is for float16 graphs."""
    # Importing ExecuTorch's serializer takes seconds, and a run of a finished bundle never needs it.
    from executorch.backends.qualcomm.serialization import qc_schema as schema
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

    precision, log = schema.QnnExecuTorchHtpPrecision, schema.QnnExecuTorchLogLevel
    htp = schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=precision.kHtpFp16 if half else precision.kHtpQuantized,
        use_weight_sharing=share_weights,
    )
    # Its Hexagon versions end at v81. The compiler goes by the chip's number, and overrides the version.
    hexagon = schema.HtpArch(min(chip.hexagon, max(schema.HtpArch)))
    options = schema.QnnExecuTorchOptions(
        # ExecuTorch's enum lacks the newest chips, and its serializer takes the plain number.
        schema.SocInfo(chip.soc_model, schema.HtpInfo(hexagon, chip.vtcm_mb)),
        schema.QnnExecuTorchBackendOptions(schema.QnnExecuTorchBackendType.kHtpBackend, htp),
        # The compiler reports memory traffic only at the debug level.
        log_level=log.kLogLevelDebug if compiling else log.kLogLevelError,
        is_from_context_binary=not compiling,
        shared_buffer=shared_buffer,
    )
    return bytes(option_to_flatbuffer(options))

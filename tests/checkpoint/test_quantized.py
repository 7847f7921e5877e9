"""Checkpoints that are quantized already, against the libraries that write them."""

import json

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.gemma_quant import replace_with_quant_layers

import qnn_llama
from qnn_llama import CheckpointError
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import HEAD_FILE, layer_file
from qnn_llama.checkpoint import open_checkpoint
from support import tiny
from support.families import FAMILIES
from support.logits import some_ids, worst_error

IDS = some_ids(24)
MOBILE = {
    "quantize_embeddings": True,
    "modules_to_not_convert": ["per_layer_model_projection"],
    "module_quant_configs": {
        "^lm_head$": {"num_bits": 2},
        "embed_tokens$": {"num_bits": 2},
        r"layers\.[01]\.mlp\.": {"num_bits": 4},
        r"layers\.\d+\.mlp\.": {"num_bits": 2},
        "per_layer_input_gate$": {"num_bits": 8},
    },
}


@pytest.fixture(scope="module")
def mobile(tmp_path_factory):
    """A tiny Gemma 4 with random codes. Its activations' limits clip some of their values."""
    model, settings = FAMILIES["gemma4"](), transformers.GemmaQuantizationConfig(**MOBILE)
    model.config.tie_word_embeddings, model.config.quantization_config = False, settings
    replace_with_quant_layers(model, settings, settings.modules_to_not_convert)
    torch.manual_seed(0)
    for module in (each for each in model.modules() if hasattr(each, "num_bits")):
        is_linear = hasattr(module, "weight_scale")
        codes, scales = [*module.parameters()][:2]
        codes.data = torch.randint(0, 256, codes.shape).to(codes.dtype)
        columns = module.in_features if is_linear else module.embedding_dim
        scales.data = (1 + torch.rand(scales.shape)) * columns**-0.5 / 2 ** (module.num_bits - 1)
        if is_linear:
            module.input_activation_scale.data.fill_(1.5 / 127)
            module.output_activation_scale.data.fill_(1.5 / 127)
    folder = tiny.save_checkpoint(tmp_path_factory.mktemp("mobile"), model)
    return folder, transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    ).requires_grad_(False)


def last_logits(model, engine):
    with qnn_llama.load(model, engine) as opened, opened.session() as session:
        return session.feed(IDS)


@pytest.mark.htp
def test_gemmas_mobile_format_keeps_its_codes_and_its_clipping(mobile, tmp_path):
    folder, reference = mobile
    options = {"soc": "SM8850,cpu", "context": 64, "prefill": 16, "output": tmp_path / "bundle"}
    bundle, forecast = (
        Bundle(qnn_llama.export(folder, **options)),
        qnn_llama.export(folder, **options, dry_run=True),
    )
    mlp = reference.model.layers[3].mlp.down_proj
    for file, name, module in (
        (layer_file(3), "layers.3.down_proj", mlp),
        (HEAD_FILE, "head", reference.lm_head),
    ):
        matrix = bundle.weights(file)[f"{name}.weight"]
        assert (matrix.bits, matrix.block_scales) == (2, None)
        assert np.array_equal(matrix.codes, (module._dequantize_weights() / module.weight_scale).round())
        np.testing.assert_allclose(matrix.scales, module.weight_scale[:, 0], rtol=1e-6)
    notes = bundle.manifest.quantization.notes
    assert any("embedding will be rounded a second time" in note for note in notes)
    assert set(notes) <= set(forecast.notes)
    assert qnn_llama.verify(bundle.path, engine="htp").passed
    assert worst_error(last_logits(bundle.path, "sim"), last_logits(bundle.path, "cpu")) < 0.1

    rounded = tiny.reference_logits(reference, IDS)[-1]
    for name, parameter in reference.named_parameters():
        parameter.data *= "activation_scale" not in name
    unclipped = tiny.reference_logits(reference, IDS)[-1]
    assert worst_error(rounded, last_logits(folder, "float")) < worst_error(rounded, unclipped) / 4


def compressed(folder, format, **weights):
    """Saves the tiny Llama so, and returns it with the weights that the library unpacks."""
    model, group = tiny.tiny_model(), {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"a": group}, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        parts = module.weight.detach().reshape(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(parts.amin(-1), parts.amax(-1), module.quantization_scheme.weights)
        module.weight_scale.data = scale
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    tiny.save_checkpoint(folder, model)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: tensor.float() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("format", "weights", "bits"),
    [
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, 8),
        ("pack-quantized", {"num_bits": 4, "strategy": "channel"}, 4),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}, None),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, None),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}, None),
    ],
)
def test_compressed_tensors_reads_as_its_library_unpacks_it(format, weights, bits, tmp_path):
    expected = compressed(tmp_path, format, **weights)["model.layers.1.mlp.down_proj.weight"]
    checkpoint = open_checkpoint(tmp_path)
    torch.testing.assert_close(checkpoint.tensor("layers.1.down_proj.weight", slice(3, 40)), expected[3:40])
    assert [*checkpoint.quantized_bits.values()] == [bits] * 14
    notes = " ".join(qnn_llama.export(tmp_path, soc="cpu", dry_run=True).notes)
    assert ("14 matrices keep" if bits else "13 more matrices will be rounded") in notes


def test_a_llamas_own_codes_reach_the_bundle_unless_a_recipe_says_otherwise(tmp_path):
    compressed(tmp_path / "model", "pack-quantized", num_bits=4, strategy="channel")
    (tmp_path / "recipe.yaml").write_text("weights: {layers.1.up_proj: int2}")
    options = {"soc": "cpu", "context": 64, "recipe": tmp_path / "recipe.yaml", "output": tmp_path / "bundle"}
    bundle, source = (
        Bundle(qnn_llama.export(tmp_path / "model", **options)),
        open_checkpoint(tmp_path / "model"),
    )
    for name, weight in bundle.weights(layer_file(1)).items():
        if name.endswith("_proj.weight"):
            assert np.array_equal(weight.codes, source.codes(name)) == ("up_proj" not in name)
    assert "layers.1.up_proj will be rounded a second time" in " ".join(bundle.manifest.quantization.notes)


def test_a_narrower_scheme_rounds_again(tmp_path):
    compressed(tmp_path, "int-quantized", num_bits=8, strategy="channel")
    kept, narrower = (
        qnn_llama.export(tmp_path, soc="cpu", ptq=ptq, dry_run=True) for ptq in ("16a8w", "16a4w")
    )
    assert narrower.context_binary_bytes < 0.7 * kept.context_binary_bytes


def test_fp8_in_blocks_that_dont_divide_the_matrix(tmp_path):
    folder, name = tiny.save_checkpoint(tmp_path), "model.layers.0.mlp.up_proj.weight"
    tensors, scales = load_file(folder / "model.safetensors"), torch.arange(1.0, 7).view(3, 2)
    codes = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors | {name: codes, f"{name}_scale_inv": scales}, folder / "model.safetensors")
    declare(folder, {"quant_method": "fp8", "weight_block_size": [48, 48]})
    expected = codes.float() * torch.kron(scales, torch.ones(48, 48))[:128, :64]
    assert torch.equal(open_checkpoint(folder).tensor("layers.0.up_proj.weight"), expected)
    declare(folder, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    with pytest.raises(CheckpointError, match="isn't stored as"):
        open_checkpoint(folder)


def declare(folder, quantization):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization}))


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "no mapping"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_what_isnt_read_is_refused_by_name(quantization, cause, tmp_path):
    declare(tiny.save_checkpoint(tmp_path), quantization)
    for dry_run in (True, False):
        with pytest.raises(CheckpointError, match=f"{cause}.*unquantized"):
            qnn_llama.export(tmp_path, soc="cpu", output=tmp_path / "out", dry_run=dry_run)

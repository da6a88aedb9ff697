"""Loading a model's weights, which come from safetensors files alone."""

import json

import pytest
import torch
from hub_support import serving

from labkit import hf

CPU = torch.device("cpu")
SETTINGS = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 8,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder that is also served as `me/tiny`."""
    with serving(tmp_path, monkeypatch) as server:
        server.root.mkdir()
        (server.root / "config.json").write_text(json.dumps(SETTINGS))
        yield server.root


def load(model):
    return hf.load_model(hf.find_files(model), torch.float32, CPU)


def test_a_config_cannot_choose_a_pickle_for_its_weights(folder):
    saved, other = (hf.build_model(SETTINGS, torch.float32, CPU) for _ in range(2))
    saved.save_pretrained(folder)
    torch.save(other.state_dict(), folder / "adapter_model.bin")
    settings = SETTINGS | {"transformers_weights": "adapter_model.bin"}
    (folder / "config.json").write_text(json.dumps(settings))
    assert torch.equal(load(folder).lm_head.weight, saved.lm_head.weight)


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_index_that_names_a_pickle_is_refused(folder, on_hub):
    weights = hf.build_model(SETTINGS, torch.float32, CPU).state_dict()
    torch.save(weights, folder / "shard.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "shard.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hf.Unavailable, match=r"shard\.bin, which is not a safetensors file"):
        load("me/tiny" if on_hub else folder)


def test_a_model_with_a_quantised_text_part_is_refused(folder):
    text = SETTINGS | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    with pytest.raises(ValueError, match="is quantised"):
        load(folder)


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_a_model_on_the_hub_loads_whole_and_a_damaged_file_is_named(folder, shard_size):
    saved = hf.build_model(SETTINGS, torch.float32, CPU)
    saved.save_pretrained(folder, max_shard_size=shard_size)
    torch.testing.assert_close(load("me/tiny").state_dict(), saved.state_dict())
    next(folder.glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(hf.Unavailable, match="damaged"):
        load(folder)

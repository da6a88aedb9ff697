"""Read a model's config.json: as it was saved, or as a transformers config."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassError

from .files import ModelFiles, find_files, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# A setting whose name ends in one of these could choose code, kernels or a pickle to load.
_CHOOSES_CODE = (
    "auto_map",
    "quantization_config",
    "implementation",
    "implementation_internal",
    "transformers_weights",
)


def read_settings(files: ModelFiles) -> dict[str, Any]:
    """Return what a model's config.json states, with no defaults filled in.

    It works for any `model_type`, and needs no transformers. The file may be in UTF-8 or UTF-16,
    with or without a byte-order mark.
    """
    return read_json(files.config_path)


def read_config(model: str | os.PathLike[str] | Mapping[str, Any]) -> PreTrainedConfig:
    """Return the transformers config of `model`, with the defaults of its family filled in.

    `model` is whatever `find_files` takes, or the settings of a config.json. The class is always
    transformers' own: a `model_type` that needs a repository's code raises `ValueError`. Settings
    that choose code or kernels are left out, quantisation among them.
    """
    from transformers import CONFIG_MAPPING, AutoConfig

    settings = model if isinstance(model, Mapping) else read_settings(find_files(model))
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise ValueError("the config has no model_type")
    if kind not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers has no class for {kind}, and a repository's own code is never run"
        )
    # AutoConfig.from_pretrained would refuse a file with a byte-order mark, and keep these.
    kept = {key: value for key, value in settings.items() if not key.endswith(_CHOOSES_CODE)}
    try:
        return AutoConfig.for_model(**copy.deepcopy(kept))  # a config edits the dicts it is given
    except StrictDataclassError as error:
        raise ValueError(f"transformers refuses the config: {error.__cause__ or error}") from None

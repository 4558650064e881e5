"""A speech LoRA that a checkpoint ships. The model does not hear without it, so it becomes part of the base model."""

from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import gather_params_ctx
from transformers.utils import find_adapter_config_file

from .family import Family


def load_shipped_adapter(model: Any, family: type[Family], path: str, hub: dict[str, Any]) -> None:
    """Merge the checkpoint's. `from_pretrained` has already added one that lies beside the weights."""
    if (subfolder := family.shipped_adapter) and find_adapter_config_file(path, subfolder=subfolder, **hub):
        model.load_adapter(path, adapter_kwargs={"subfolder": subfolder, **hub})
    merge_shipped_adapter(model, family)


def merge_shipped_adapter(model: Any, family: type[Family]) -> None:
    """Merge the active adapter that transformers has put in the model, so that a reference or a teacher keeps it."""
    if family.shipped_adapter is None or not vars(model).get("_hf_peft_config_loaded"):
        return
    for name, layer in list(model.named_modules()):
        if isinstance(layer, BaseTunerLayer):
            _merge(layer)
            model.set_submodule(name, layer.get_base_layer())
    model._hf_peft_config_loaded = False
    del model.peft_config
    model._weight_conversions = None  # or saving would undo the adapter's renamings, and write keys that never load
    if hasattr(model.config, "has_lora_adapter"):
        model.config.has_lora_adapter = False
    for parameter in model.parameters():  # adding the adapter froze them
        parameter.requires_grad_(parameter.is_floating_point() and not hasattr(parameter, "quant_state"))


def _merge(layer: Any) -> None:
    if not any(parameter.is_meta for parameter in layer.parameters()):  # FSDP fills these later, from the first process
        with gather_params_ctx(list(layer.parameters())):
            layer.merge()

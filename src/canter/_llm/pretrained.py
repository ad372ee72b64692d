"""Reading and writing models in the forms of transformers and peft."""

import copy
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from canter._errors import UsageError, require
from canter._storage.atomic import sync, sync_folder

# These ways to start a LoRA change the base by chance or by data, which loading cannot repeat.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")

Module = TypeVar("Module", bound=nn.Module)


def located(name: str | os.PathLike[str]) -> str:
    """A folder as an absolute path, which an adapter can find again. A name stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else os.fspath(name)


def load_model(name: str, dtype: torch.dtype, lora: bool, trust_remote_code: bool) -> object:
    """A model, or an adapter on its base. Weights that will be trained come as float32."""
    transformers = require("transformers", "llm")
    options = {"trust_remote_code": trust_remote_code, "use_safetensors": True}
    load = transformers.AutoModelForCausalLM.from_pretrained
    try:
        if transformers.utils.find_adapter_config_file(name) is None:
            return load(name, dtype=dtype if lora else torch.float32, **options)
        peft = require("peft", "llm")
        transformers.utils.cached_file(name, "adapter_model.safetensors")  # or peft reads a pickle
        config = peft.PeftConfig.from_pretrained(name)
        base = load(config.base_model_name_or_path, dtype=dtype, **options)
        model = peft.PeftModel.from_pretrained(
            base, name, is_trainable=not config.is_prompt_learning
        )
        if config.is_prompt_learning:  # which peft loads only frozen
            model.prompt_encoder.requires_grad_(True)
        return model
    except (OSError, ValueError) as error:
        raise _refused("model", name, error) from error


def load_tokenizer(name: str, trust_remote_code: bool) -> object:
    if not name:
        raise UsageError("the model was not loaded by name, so pass its tokenizer too")
    try:
        return require("transformers", "llm").AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise _refused("tokenizer", name, error) from error


def _refused(what: str, name: str, error: Exception) -> UsageError:
    cause = " ".join(str(error).split())
    if "trust_remote_code" in cause:
        cause = "it comes with code of its own; if you trust that, set trust_remote_code=True"
    elif name.startswith((".", "/", "~")) and not os.path.isdir(name):
        cause = "there is no such folder"
    return UsageError(f'cannot load the {what} "{name}": {cause:.400}')


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "disable_adapter")


def frozen_copy(module: Module, shared: Iterable[object]) -> Module:
    """Turning an adapter off would not do: PiSSA, trained biases and others change the base."""
    return copy.deepcopy(module, {id(x): x for x in shared}).requires_grad_(False)


def stop_sharing_trained(frozen: nn.Module) -> None:
    """Give a frozen copy its own of any shared weight that has since been unfrozen."""
    for module in frozen.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad:
                setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))


def with_lora(model: Any, lora: object) -> Any:
    """`lora` is a rank, for every linear layer but the head, or a `peft.LoraConfig`."""
    peft = require("peft", "llm")
    if has_adapter(model):
        raise UsageError("the model already has an adapter, which will be trained: leave out lora")
    if type(lora) is int and lora > 0:
        lora = peft.LoraConfig(
            r=lora, lora_alpha=2 * lora, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if not isinstance(lora, peft.LoraConfig):
        raise UsageError(f"lora must be a rank or a peft.LoraConfig, not {lora!r:.60}")
    return peft.get_peft_model(model, lora)


def _add_changed_base(model: Any, file: Path) -> None:
    """peft loads any weight of the base that it finds in an adapter's file."""
    start = getattr(getattr(model, "active_peft_config", None), "init_lora_weights", None)
    if str(start).startswith(_UNREPEATABLE):
        base = {
            k: x.contiguous()
            for k, x in model.state_dict().items()
            if k.endswith(".base_layer.weight")
        }
        tensors = base | safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file(tensors, file, {"format": "pt"})


def save(model: Any, tokenizer: Any, folder: Path, weights: Mapping[str, Tensor] | None) -> None:
    """Write the model, with `weights` in place of its own. A kill leaves the old or the new.

    A folder cannot be replaced by one rename. But the weights are one file, and the other files
    are the same at each save.
    """
    other = "config.json" if has_adapter(model) else "adapter_config.json"
    if (folder / other).exists():  # the files of both kinds together would load as neither
        held = "a whole model" if has_adapter(model) else "an adapter"
        raise UsageError(f"{folder} holds {held}, and this policy is none: choose another folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    for left in folder.parent.glob(".canter-model.*.tmp"):
        if (left / folder.name).exists():
            shutil.rmtree(left, ignore_errors=True)
    draft = folder.parent / f".canter-model.{uuid.uuid4().hex}.tmp" / folder.name
    state = model.state_dict()
    if weights is not None:  # tied weights have several names, and must stay one tensor
        names = {id(p): name for name, p in model.named_parameters()}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if names[id(parameter)] in weights:
                state[name] = weights[names[id(parameter)]]
    options = {"save_embedding_layers": False} if has_adapter(model) else {"max_shard_size": 2**60}
    try:
        draft.mkdir(parents=True)
        model.save_pretrained(draft, state_dict=state, **options)
        _add_changed_base(model, draft / "adapter_model.safetensors")
        tokenizer.save_pretrained(draft)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        for path in files:
            with path.open("rb+") as file:
                sync(file.fileno())
        if folder.exists():
            for path in files:
                (target := folder / path.relative_to(draft)).parent.mkdir(exist_ok=True)
                os.replace(path, target)
        else:
            draft.rename(folder)
        sync_folder(folder)
        sync_folder(folder.parent)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)

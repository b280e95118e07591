"""Opening a saved model beside the live one, and running either in fp32, with one layer in memory at a time."""

import logging
import mmap
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.models.adapters import token_layers
from burnish.models.attention import use_attn_implementation
from burnish.models.loading import LoadOptions, weights_not_stored, without_progress_bars
from burnish.models.parts import Model, transformer_layers
from burnish.models.placement import is_quantized
from burnish.utils.hardware import HeapTrimmer
from burnish.utils.modules import during_calls, eval_mode, override_items

Read = Callable[[Tensor], Tensor]  # gives the values of a model's parameter or buffer
Tensors = dict[str, Tensor]
Place = tuple[Tensors, str, Tensor]  # a module's parameters or buffers, a name in them, and its tensor
_CHUNK = 1 << 20


class StoredWeights:
    """Reads the weights of a model whose parameters are only placeholders, unless something has written to them."""

    def __init__(self) -> None:
        self._readers: dict[Tensor, tuple[Callable[[], Tensor], int, int]] = {}

    def placeholder(self, like: Tensor, read: Callable[[], Tensor] | None) -> nn.Parameter:
        """Return zeros that stand for what `read` returns. Unlike the heap's, these take no memory until written."""
        pages = mmap.mmap(-1, max(like.nbytes, 8), access=mmap.ACCESS_COPY)
        zeros = torch.frombuffer(pages, dtype=torch.uint8)[: like.nbytes].view(like.dtype)
        weight = nn.Parameter(zeros.view(like.shape), requires_grad=False)
        if read is not None:
            self._readers[weight] = (read, weight._version, weight.data_ptr())
        return weight

    def __call__(self, weight: Tensor) -> Tensor:
        if weight not in self._readers:
            return weight.data
        read, *state = self._readers[weight]
        return read() if state == [weight._version, weight.data_ptr()] else weight.data


@contextmanager
def open_on_disk(
    model_class: type[PreTrainedModel], name: str | Path, options: LoadOptions, scratch: Path | None = None
) -> Iterator[tuple[PreTrainedModel, StoredWeights]]:
    """Yield what `from_pretrained` opens, with its weights left in their files. Those that it lacks are zero.

    transformers writes weights that it has to convert, such as those of experts, to a folder inside `scratch`.
    """
    with TemporaryDirectory(dir=scratch, prefix=".offload-") as offloaded:
        device_map = {"": "disk", "no_such_module": "cpu"}  # Older releases of accelerate refuse the disk alone.
        placement = {"device_map": device_map, "offload_folder": offloaded, "output_loading_info": True}
        with quietly():
            model, report = model_class.from_pretrained(name, **options, **placement)
        stored, lacking = StoredWeights(), weights_not_stored(report)
        replace_offloaded(
            model, lambda key, like, read: stored.placeholder(like, None if key in lacking else read), lacking
        )
        yield model, stored


def replace_offloaded(
    model: PreTrainedModel, make: Callable[[str, Tensor, Callable[[], Tensor]], Tensor], others: Collection[str] = ()
) -> None:
    """Replace each weight on disk, and `others`, with `make(name, weight, read)`. Remove accelerate's hooks."""
    made: dict[Tensor, Tensor] = {}
    for key, weight in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = key.rpartition(".")
        module = model.get_submodule(owner)
        if weight not in made and (weight.is_meta or key in others):
            stored = getattr(getattr(module, "_hf_hook", None), "weights_map", {})
            made[weight] = make(key, weight, partial(lambda weights, name: weights[name], stored, attribute))
        setattr(module, attribute, made.get(weight, weight))
    for module in model.modules():
        getattr(getattr(module, "_hf_hook", None), "original_devices", {}).clear()  # Or it would load them.
        remove_hook_from_module(module)
    vars(model).pop("hf_device_map", None)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the libraries' remarks on a model that the user has not asked for."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with without_progress_bars(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def equal_when_rounded(first: Tensor, second: Tensor) -> bool:
    """Return whether one tensor is the other, rounded. Loading may have cast it back to fp32 since."""
    second = second.to(first.device)
    if first.dtype == second.dtype and torch.equal(first, second):
        return True
    if first.shape != second.shape or not (first.is_floating_point() and second.is_floating_point()):
        return False
    ways = dict.fromkeys([first.dtype, second.dtype, torch.bfloat16, torch.float16])
    chunks = list(zip(first.reshape(-1).split(_CHUNK), second.reshape(-1).split(_CHUNK), strict=True))
    return any(
        all(_equal(values.to(dtype).to(rounded.dtype), rounded) for values, rounded in pairs)
        for dtype in ways
        for pairs in (map(reversed, chunks), chunks)
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    """A stored base may have NaN in rows that no token uses."""
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


@torch.no_grad()
def fp32_logits(model: Model, ids: Tensor, device: torch.device, read: Read = lambda weight: weight.data) -> Tensor:
    """Return the model's own output for `ids`. Each layer is cast to fp32 and put on `device` only while it runs."""
    places = {layer: _places(layer) for layer in (*transformer_layers(model), *token_layers(model))}
    in_layers = {id(attributes) for of_layer in places.values() for attributes, _, _ in of_layer}
    trim_heap = HeapTrimmer()

    def load(tensor: Tensor) -> Tensor:
        trim_heap()
        return read(tensor).to(device, torch.float32 if tensor.is_floating_point() else None)

    def blank(tensor: Tensor) -> Tensor:
        """It takes no memory. Models read the dtype and the device of layers that are not running."""
        return torch.zeros((), device=device).expand(tensor.shape) if tensor.is_floating_point() else load(tensor)

    with ExitStack() as stack, eval_mode(model), use_attn_implementation(model.config.get_text_config(), "eager"):
        stack.enter_context(_replaced([place for place in _places(model) if id(place[0]) not in in_layers], load))
        for layer, of_layer in places.items():
            stack.enter_context(_replaced(of_layer, blank))
            stack.enter_context(during_calls(layer, partial(_replaced, of_layer, load)))
        return model(input_ids=ids.to(device), use_cache=False).logits.float().cpu()


def _places(module: nn.Module) -> list[Place]:
    """Return where a module holds its parameters and buffers. Quantized ones can only stay as they are."""
    holders = [cast(Tensors, held) for part in module.modules() for held in (part._parameters, part._buffers)]
    places = ((attributes, name, tensor) for attributes in holders for name, tensor in attributes.items())
    return [place for place in places if place[2] is not None and not is_quantized(place[2])]


def _replaced(places: list[Place], make: Read) -> AbstractContextManager[None]:
    """Put what `make` returns in every place inside the block. Not every device lets `.data` move to it."""
    made: dict[Tensor, Tensor] = {}
    for _, _, tensor in places:
        if tensor not in made:
            is_weight = isinstance(tensor, nn.Parameter)
            made[tensor] = nn.Parameter(make(tensor), requires_grad=False) if is_weight else make(tensor)
    return override_items([(attributes, name, made[tensor]) for attributes, name, tensor in places])

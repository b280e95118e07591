"""The part of a model that sees images, and the ways in which they reach its text."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.data.images import ImageTokenizer, LazyImage
from burnish.data.sequence import ImageSpan
from burnish.memory import checkpointing
from burnish.models.loading import split_model
from burnish.utils.errors import InputError
from burnish.utils.modules import override_attributes

_CACHED_BYTES = 1 << 27


def media_token_ids(model: Any) -> set[int]:
    """The tokens that stand for images and videos, which no policy may write."""
    config = model.config
    return {each for kind in ("image", "video") if (each := getattr(config, f"{kind}_token_id", None)) is not None}


def vision_parameters(model: Any) -> list[nn.Parameter]:
    """Of the vision tower and its projector: all that is neither the decoder nor its head."""
    network, decoder, _ = split_model(model)
    own = {id(each) for part in (decoder, network.get_output_embeddings()) if part for each in part.parameters()}
    return [each for each in network.parameters() if id(each) not in own]


class VisionTower:
    def __init__(self, model: Any, image_tokenizer: ImageTokenizer, device: torch.device, recomputes: bool) -> None:
        self._model, self.image_tokenizer, self._device = model, image_tokenizer, device
        self._base_model, _, text_layers = split_model(model)
        layers = (each for each in self._base_model.modules() if isinstance(each, GradientCheckpointingLayer))
        self._recomputed = [each for each in layers if each not in text_layers and recomputes]
        self._is_frozen = not any(each.requires_grad for each in vision_parameters(model))
        self._known: OrderedDict[tuple[LazyImage, torch.dtype], Tensor] = OrderedDict()
        self.token: int = self._base_model.config.image_token_id
        self.can_pack = False  # until the check at load shows that it may

    def model_inputs(self, ids: Tensor, images: Sequence[ImageSpan]) -> dict[str, Any]:
        """For the model's own forward pass on rows that all have these images."""
        kinds = signature(type(self._base_model).forward).parameters.keys() & {"mm_token_type_ids", "token_type_ids"}
        pictures = [each.image for each in images] * len(ids)
        return self._pixels(pictures) | dict.fromkeys(kinds, (ids == self.token).long())

    def positions(self, ids: Tensor, images: Sequence[ImageSpan]) -> Tensor:
        """Of one sequence, as [axes, tokens]."""
        find = getattr(self._base_model.base_model, "get_rope_index", None)
        if find is None or not images:
            return torch.arange(len(ids), device=ids.device)[None]
        grids, row = torch.cat([self.image_tokenizer.frame(each.image.size).grid for each in images]), ids.cpu()[None]
        return find(row, mm_token_type_ids=(row == self.token).int(), image_grid_thw=grids)[0][:, 0].to(ids.device)

    @contextmanager
    def embedding(self, tokens: Tensor, pictures: Sequence[LazyImage], first: int = 0) -> Iterator[None]:
        """In a pass over `tokens` from `first` on, the images' features take the place of their placeholders."""

        def merge(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            found = {each: self._features(each, output.dtype) for each in dict.fromkeys(pictures)}
            features, places = (
                torch.cat([found[each] for each in pictures]),
                (tokens == self.token).nonzero()[:, 0] - first,
            )
            if len(features) != len(places):
                raise InputError(f"The model gives {len(features)} features where its processor makes {len(places)}.")
            inside = (places >= 0) & (places < output.shape[1])
            return output.index_copy(1, places[inside], features[inside][None].to(output.dtype))

        with self._base_model.get_input_embeddings().register_forward_hook(merge):
            yield

    @contextmanager
    def running(self, is_sharded: bool) -> Iterator[None]:
        """Around any pass. Under FSDP, a rank without images must still give the tower a gradient, if only of 0."""

        def touch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            return output + sum(
                each.flatten()[:0].sum() for each in vision_parameters(self._model) if each.requires_grad
            )

        if self._is_frozen or not torch.is_grad_enabled():
            yield
        elif is_sharded:
            with checkpointing(self._recomputed), self._base_model.get_input_embeddings().register_forward_hook(touch):
                yield
        else:
            with checkpointing(self._recomputed):
                yield

    def clear_cache(self) -> None:
        self._known.clear()

    def _features(self, picture: LazyImage, dtype: torch.dtype) -> Tensor:
        if not self._is_frozen:
            return self._computed(picture)
        if (key := (picture, dtype)) not in self._known:  # sampler, reference and policy then share one pass
            while sum(each.nbytes for each in self._known.values()) > _CACHED_BYTES:
                self._known.popitem(last=False)
            with torch.no_grad(), override_attributes(list(self._base_model.modules()), training=False):
                self._known[key] = self._computed(picture)
        return self._known[key]

    def _computed(self, picture: LazyImage) -> Tensor:
        found = self._base_model.base_model.get_image_features(
            **self._pixels([picture]), return_dict=True
        ).pooler_output
        return torch.cat([each.reshape(-1, each.shape[-1]) for each in found])

    def _pixels(self, pictures: Sequence[LazyImage]) -> dict[str, Any]:
        dtype, found = (
            self._base_model.get_input_embeddings().weight.dtype,
            self.image_tokenizer.inputs(pictures).items(),
        )
        return {name: each.to(self._device, dtype if each.is_floating_point() else None) for name, each in found}

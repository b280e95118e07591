"""`VisionTower` runs a model's image encoder and puts the features of images among the text's embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from inspect import signature
from typing import NamedTuple

import torch
from torch import Tensor, nn

from burnish.data.images import ImageTokenizer, LazyImage
from burnish.data.sequence import ImageSpan
from burnish.memory import checkpointing
from burnish.models.batch import TokenBatch
from burnish.models.image_attention import ImageAttention
from burnish.models.parts import Model, split_model, transformer_layers
from burnish.utils import InputError
from burnish.utils.modules import eval_mode

_CACHE_BYTES = 1 << 27
_MERGE_FIELDS = ("spatial_merge_size", "scale_factor", "pooling_kernel_size", "downsample_factor")  # patches a side


class TowerSizes(NamedTuple):
    width: int
    inner: int  # of its MLP
    layers: int
    patches: int  # that become one token
    norms: int  # in a layer


def media_token_ids(model: Model) -> set[int]:
    """Return the placeholder tokens of images, videos and audio, which a policy must never sample."""
    ids = (getattr(model.config, name, None) for name in ("image_token_id", "video_token_id", "audio_token_id"))
    return {token for token in ids if token is not None}


def vision_parameters(model: Model) -> list[nn.Parameter]:
    """Return the weights of the vision tower and its projector, which are all but the decoder's and the head's."""
    base, decoder, _ = split_model(model)
    text = {id(weight) for part in (decoder, base.get_output_embeddings()) if part for weight in part.parameters()}
    return [weight for weight in base.parameters() if id(weight) not in text]


@dataclass(eq=False, repr=False)
class VisionTower:
    """The image encoder of a vision-language model. If it is frozen, the features of recent images are cached."""

    model: Model
    image_tokenizer: ImageTokenizer
    device: torch.device
    recomputes: bool  # whether its layers use activation checkpointing
    can_pack: bool = False  # This and the next are the result of `probe_images`.
    bidirectional_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        self._base, self._decoder, text_layers = split_model(self.model)
        if getattr(self._base.config, "image_token_id", None) is None:
            raise InputError(f"{type(self._base).__name__} takes no images. Give a tokenizer, not a processor.")
        if self._base.config.model_type == "paligemma":
            raise InputError("PaliGemma reads its prompt in both directions, which burnish does not support.")
        self._layers = [layer for layer in transformer_layers(self._base) if layer not in text_layers]
        self.is_frozen = not any(weight.requires_grad for weight in vision_parameters(self.model))
        self._image_token: int = self._base.config.image_token_id
        self._cache: dict[tuple[LazyImage, torch.dtype], Tensor] = {}

    @property
    def sizes(self) -> TowerSizes:
        """Return the encoder's sizes. A model that projects patches without an encoder has no layers."""
        parts = [part for layer in self._layers[:1] for part in layer.modules()]
        config = self._base.config.vision_config
        width = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 0)
        inner = max((part.in_features for part in parts if isinstance(part, nn.Linear)), default=0)
        norms = sum(type(part).__name__.endswith("Norm") for part in parts)
        return TowerSizes(width, inner, len(self._layers), self._patches, norms)

    @property
    def _patches(self) -> int:
        config = self._base.config
        if tokens := getattr(config, "mm_tokens_per_image", None):
            return (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // tokens
        sides = (getattr(part, name, None) for part in (config, config.vision_config) for name in _MERGE_FIELDS)
        return next(filter(None, sides), 1) ** 2

    def padded_inputs(self, input_ids: Tensor, images: Sequence[LazyImage]) -> dict[str, Tensor]:
        """Return the model's image arguments for `input_ids` [rows, tokens], whose rows hold `images` in order."""
        if not images:
            return {}
        names = signature(type(self._base).forward).parameters.keys() & {"mm_token_type_ids", "token_type_ids"}
        return self._pixels(images) | dict.fromkeys(names, (input_ids == self._image_token).long())

    def positions(self, ids: Tensor, spans: Sequence[ImageSpan]) -> Tensor:
        """Return the position ids of one sequence, as [axes, tokens]."""
        get_rope_index = getattr(self._base.base_model, "get_rope_index", None)
        if get_rope_index is None or not spans:
            return torch.arange(len(ids), device=ids.device)[None]
        grids = torch.cat([self.image_tokenizer.frame(span.image.size).grid for span in spans])
        row = ids.cpu()[None]
        positions = get_rope_index(row, mm_token_type_ids=(row == self._image_token).int(), image_grid_thw=grids)[0]
        return positions[:, 0].to(ids.device)

    def attention(self, batch: TokenBatch) -> ImageAttention | None:
        """Return the attention within the batch's images, unless it is causal."""
        has_any = self.bidirectional_layers and any(batch.images)
        return ImageAttention.of(batch, self._image_token, self.bidirectional_layers) if has_any else None

    @contextmanager
    def embed_images(self, ids: Tensor, images: Sequence[LazyImage], start: int = 0) -> Iterator[None]:
        """Replace the placeholders' embeddings with the images' features, in a pass over `ids` from `start` on."""
        deepstack: dict[str, object] = {}

        def merge(module: nn.Module, args: object, output: Tensor) -> Tensor:
            by_image = {image: self._features(image, output.dtype) for image in dict.fromkeys(images)}
            features = torch.cat([by_image[image] for image in images])
            places = (ids == self._image_token).nonzero()[:, 0] - start
            if len(features) != len(places):
                raise InputError(f"The model gives {len(features)} features where its processor makes {len(places)}.")
            is_local = (places >= 0) & (places < output.shape[1])
            first, *deeper = features[is_local].to(output.dtype).unbind(1)
            if deeper:
                mask = output.new_zeros(output.shape[:2], dtype=torch.bool).index_fill_(1, places[is_local], True)
                deepstack.update(visual_pos_masks=mask, deepstack_visual_embeds=deeper)
            return output.index_copy(1, places[is_local], first[None])

        def add_deepstack(module: nn.Module, args: tuple, kwargs: dict[str, object]) -> tuple[tuple, dict[str, object]]:
            return args, kwargs | deepstack

        with (
            self._base.get_input_embeddings().register_forward_hook(merge),
            self._decoder.register_forward_pre_hook(add_deepstack, with_kwargs=True),
        ):
            yield

    @contextmanager
    def active(self, uses_fsdp: bool) -> Iterator[None]:
        """Checkpoint the tower in the block. Under FSDP, also give it a zero gradient on a rank without images."""

        def add_zero(module: nn.Module, args: object, output: Tensor) -> Tensor:
            return output + sum(p.flatten()[:0].sum() for p in vision_parameters(self.model) if p.requires_grad)

        trains = not self.is_frozen and torch.is_grad_enabled()
        hook = self._base.get_input_embeddings().register_forward_hook(add_zero) if trains and uses_fsdp else None
        with hook or nullcontext(), checkpointing(self._layers if trains and self.recomputes else ()):
            yield

    def clear_cache(self) -> None:
        """Forget the cached features."""
        self._cache.clear()

    def _features(self, image: LazyImage, dtype: torch.dtype) -> Tensor:
        if not self.is_frozen:
            return self._encode(image)
        if (image, dtype) not in self._cache:  # the sampler, the reference and the policy then share one pass
            while sum(features.nbytes for features in self._cache.values()) > _CACHE_BYTES:
                del self._cache[next(iter(self._cache))]
            with torch.no_grad(), eval_mode(self._base):
                self._cache[image, dtype] = self._encode(image)
        return self._cache[image, dtype]

    def _encode(self, image: LazyImage) -> Tensor:
        """Return [tokens, levels, width]: the embeddings, and then what Qwen3-VL adds after its first layers."""
        output = self._base.base_model.get_image_features(**self._pixels([image]), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        parts = ([level] if isinstance(level, Tensor) else level for level in levels)
        return torch.stack([torch.cat([tile.reshape(-1, tile.shape[-1]) for tile in tiles]) for tiles in parts], dim=1)

    def _pixels(self, images: Sequence[LazyImage]) -> dict[str, Tensor]:
        dtype = self._base.get_input_embeddings().weight.dtype
        inputs = self.image_tokenizer.inputs(images).items()
        return {name: value.to(self.device, dtype if value.is_floating_point() else None) for name, value in inputs}

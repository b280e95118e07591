"""The private method of TRL's GRPO and RLOO that users' own `compute_loss` calls."""

from torch import Tensor, nn


class LogpsMixin:
    """Gives overrides of `compute_loss` the method with which they score tokens in TRL."""

    temperature: float

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int,
        batch_size: int | None = None, compute_entropy: bool = False, compute_aux_loss: bool = False, **inputs: object,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
        """Score the last `logits_to_keep` tokens of a micro-batch. It runs whole, whatever `batch_size` is."""
        inputs = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}  # those of images
        inputs |= {"output_router_logits": True} if compute_aux_loss else {}
        outputs = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **inputs)
        logps = (outputs.logits[:, -logits_to_keep - 1 : -1].float() / self.temperature).log_softmax(-1)
        mask = attention_mask[:, -logits_to_keep:]
        entropies = -(logps.exp() * logps).sum(-1) * mask if compute_entropy else None
        chosen = logps.gather(-1, input_ids[:, -logits_to_keep:, None]).squeeze(-1) * mask
        return chosen, entropies, outputs.aux_loss if compute_aux_loss else None

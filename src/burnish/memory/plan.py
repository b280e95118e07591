"""Choosing what to recompute and offload within a memory budget. Only sizes decide, so that runs are repeatable."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from burnish.utils import InputError

_MAX_TOKENS = 1 << 40
MAX_SEQUENCES = 256  # that the sampler decodes together
_OFFLOADED_IN_FLIGHT = 6  # tensors that are on their way to the host or back


class ActivationPolicy(NamedTuple):
    """What a forward pass does with its activations."""

    recomputed: int = 0  # the number of layers, counted from the first
    keeps_attention: bool = False
    offloads: bool = False

    def describe(self, layers: int) -> str:
        """Return the policy in words, for a model with this many layers."""
        exception = " except attention" if self.keeps_attention else ""
        parts = [f"{self.recomputed} of {layers} layers recomputed{exception}"] if self.recomputed else []
        return " and ".join([*parts, "activations offloaded"] if self.offloads else parts) or "nothing recomputed"


class SamplerPlan(NamedTuple):
    """What the sampler may use beside its usual cache. No activations exist while it runs."""

    max_rows: int
    max_cache_tokens: int  # for a prompt that is longer than those of training
    copied_bytes: int  # for copies of the weights


@dataclass(frozen=True)
class MemoryNeeds:
    """The sizes of a run. Fields that end in `_bytes` are for one token."""

    fixed: dict[str, int]  # the bytes that do not depend on the plan, by what they hold
    layers: int
    saved_bytes: int  # what a layer saves for backward
    working_bytes: int  # a layer's activations during its backward; a fused layer may save less than this
    hidden_bytes: int  # a layer's input, or its attention's output
    cache_bytes: int  # the keys and values of all layers
    row_tokens: int  # the longest input that cannot be split
    typical_tokens: int  # the largest micro-batch when memory is plentiful
    min_cache_tokens: int = 0
    max_cache_tokens: int = 0
    is_padded: bool = False
    sequences: int = 0  # that the sampler draws in a round
    samplers: int = 0  # that each draw so many beside the update, and not in turn with it
    sequence_bytes: int = 0  # the logits of one of them with their temporaries, and its recurrent states
    copied_bytes: tuple[int, ...] = ()  # the sampler's copies of the weights: of the layers', and with the head's
    tower_bytes: int = 0  # what a vision tower that is trained saves for a token, if that is an image's
    adapted_weights: int = 0  # the bytes of a layer's copies of its experts with their adapter

    def kept_bytes(self, policy: ActivationPolicy) -> int:
        """Return what the forward pass saves of one token for backward, wherever that is held."""
        checkpoint_bytes = self.hidden_bytes * (2 if policy.keeps_attention else 1)
        return (self.layers - policy.recomputed) * self.saved_bytes + policy.recomputed * checkpoint_bytes

    def peak_bytes(self, tokens: int, policy: ActivationPolicy) -> int:
        """Return the peak size of the activations in a pass over `tokens`."""
        # A layer in backward holds its activations, and as much again in gradients and temporaries.
        return tokens * ((0 if policy.offloads else self.kept_bytes(policy)) + 2 * self.working_bytes)


@dataclass(frozen=True, kw_only=True)
class AcceleratorNeeds(MemoryNeeds):
    """An accelerator reuses freed memory at once, so its peak is the LM head's or the last layer's, not their sum."""

    head_bytes: int  # the head's inputs and their gradients
    logit_bytes: int  # the logits of the whole vocabulary and their gradient
    tile_tokens: int  # the logits of this many tokens fill a tile, and no more exist at once

    def peak_bytes(self, tokens: int, policy: ActivationPolicy) -> int:
        in_flight = _OFFLOADED_IN_FLIGHT * self.hidden_bytes if policy.recomputed else self.saved_bytes
        held = in_flight if policy.offloads else self.kept_bytes(policy)
        is_last_kept = policy.recomputed < self.layers and not policy.offloads
        layer = tokens * (self.working_bytes - self.saved_bytes if is_last_kept else self.working_bytes)
        head = tokens * self.head_bytes + min(tokens, self.tile_tokens) * self.logit_bytes
        return tokens * held + max(layer, head)


@dataclass(frozen=True)
class ActivationPlan:
    """Gives the fastest activation policy that fits `budget` bytes, for a pass of any length."""

    needs: MemoryNeeds
    budget: int
    recomputes: bool | str | None = None  # True, False or "selective"; None leaves it to the plan
    offloads: bool | None = None
    min_tokens: int = 0  # Below this size, more micro-batches cost more than recomputation does.

    @property
    def free_bytes(self) -> int:
        """Return what the activations may take."""
        return self.budget - sum(self.needs.fixed.values()) - self.needs.samplers * sum(self._sampling.values())

    @property
    def _sampler_bytes(self) -> int:
        """A sampler may take all that is not fixed, unless it runs beside the update. Those then share half."""
        return (self.budget - sum(self.needs.fixed.values())) // (2 * self.needs.samplers or 1)

    @property
    def _sampling(self) -> dict[str, int]:
        rows, _, copied_bytes = self.sampler
        cache = self._cache_bytes + min(rows, self.needs.sequences) * self.needs.sequence_bytes
        return {"sampler's cache": cache} | ({"sampler's weights": copied_bytes} if copied_bytes else {})

    @property
    def max_tokens(self) -> int:
        """Return the tokens that fit with the fastest policy, or up to `min_tokens` if recomputation makes room."""
        fastest, *others = self._policies()
        recomputing = (self._tokens_that_fit(policy) for policy in others if policy.offloads == fastest.offloads)
        return max(self._tokens_that_fit(fastest), min(max(recomputing, default=0), self.min_tokens), 1)

    @property
    def cache_tokens(self) -> int:
        return max(self._sampler_bytes // 2 // self.needs.cache_bytes, 1)  # The rest is for logits and the prefill.

    @property
    def sampler(self) -> SamplerPlan:
        needs = self.needs
        rows = min(max(self._sampler_bytes // 4 // max(needs.sequence_bytes, 1), 1), MAX_SEQUENCES)
        spare_bytes = self._sampler_bytes - self._cache_bytes - min(rows, needs.sequences) * needs.sequence_bytes
        copied_bytes = max((size for size in needs.copied_bytes if size <= spare_bytes), default=0)
        return SamplerPlan(rows, max(self.cache_tokens, needs.min_cache_tokens), copied_bytes)

    @property
    def fits(self) -> bool:
        """Return whether the smallest plan is within the budget."""
        return sum(self.breakdown(1).values()) <= self.budget

    def activation_policy(self, tokens: int) -> ActivationPolicy:
        """Return the fastest policy that fits, or else the smallest."""
        policies = self._policies()
        fitting = (policy for policy in policies if self.activation_bytes(tokens, policy) <= self.free_bytes)
        return next(fitting, None) or min(reversed(policies), key=lambda policy: self.activation_bytes(tokens, policy))

    def activation_bytes(self, tokens: int, policy: ActivationPolicy) -> int:
        """Return the peak size of the activations in a pass over `tokens`."""
        needs = self.needs
        total = needs.peak_bytes(tokens, policy) + 2 * needs.adapted_weights  # one layer's, with its gradient
        if not policy.offloads:
            total += (needs.layers - policy.recomputed) * needs.adapted_weights + tokens * needs.tower_bytes
        return total

    def breakdown(self, micro_batch_tokens: int) -> dict[str, int]:
        """Return the bytes at the peak, by use. A sampler that takes turns with the update shares its memory."""
        needs = self.needs
        passes = (min(micro_batch_tokens, needs.typical_tokens), needs.row_tokens)
        activations = max(self.activation_bytes(tokens, self.activation_policy(tokens)) for tokens in passes)
        sampling = {name: size * max(needs.samplers, 1) for name, size in self._sampling.items()}
        if needs.samplers:
            return needs.fixed | sampling | {"activations": activations}
        return needs.fixed | ({"activations": activations} if activations >= sum(sampling.values()) else sampling)

    def check(self) -> None:
        """Raise an error that says what would help, unless the smallest plan fits."""
        if self.fits:
            return
        parts = self.breakdown(1)
        advice = {
            "raise memory_budget if there is more memory": True,
            "lower per_device_train_batch_size": self.needs.is_padded,
            "use shorter rows or samples": self.free_bytes > 0,
            "leave activation_checkpointing on auto": self.free_bytes > 0 and self.recomputes not in (None, True),
            "allow activation_offloading": self.free_bytes > 0 and self.offloads is False,
            "lower max_staleness": self.needs.samplers > 1,
            "train a LoRA adapter": parts.get("optimizer", 0) > parts.get("weights", 0),
        }
        sizes = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size)
        problem = f"The run needs at least {gigabytes(sum(parts.values()))} ({sizes})"
        remedies = "; ".join([*filter(advice.get, advice), "use a smaller model"])
        raise InputError(f"{problem}, but the budget is {gigabytes(self.budget)}. What would help: {remedies}.")

    @property
    def _cache_bytes(self) -> int:
        needs = self.needs
        return needs.cache_bytes * max(min(needs.max_cache_tokens, self.cache_tokens), needs.min_cache_tokens)

    def _tokens_that_fit(self, policy: ActivationPolicy) -> int:
        sizes = range(1, _MAX_TOKENS)
        return bisect_right(sizes, self.free_bytes, key=lambda tokens: self.activation_bytes(tokens, policy))

    def _policies(self) -> list[ActivationPolicy]:
        """Return the policies that the settings allow, from the fastest to the smallest."""
        layers, offloads = self.needs.layers, bool(self.offloads)
        if self.recomputes is None:
            policies = [ActivationPolicy(count, count > 0, offloads) for count in range(layers + 1)]
        else:
            policies = [ActivationPolicy(layers if self.recomputes else 0, self.recomputes == "selective", offloads)]
        offloaded = policies[-1]._replace(offloads=True)
        if self.recomputes is None and not offloads:
            policies.append(ActivationPolicy(layers))
        return [*policies, offloaded] if self.offloads is None else policies


def gigabytes(size: float) -> str:
    """Format a number of bytes."""
    return f"{size / 1e9:.2f} GB"

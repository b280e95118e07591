"""Choosing what to recompute and offload within a memory budget. Only sizes decide, so that runs are repeatable."""

from dataclasses import dataclass
from typing import NamedTuple

from burnish.utils import InputError


@dataclass(frozen=True)
class MemoryNeeds:
    """The sizes of a run. Fields that end in `_bytes` are for one token."""

    fixed: dict[str, int]  # the bytes that do not depend on the plan, by what they hold
    layers: int
    saved_bytes: int  # what a layer saves for backward
    working_bytes: int  # a layer's activations during its backward; a fused layer saves less than this
    hidden_bytes: int  # a layer's input, or its attention's output
    cache_bytes: int  # the keys and values of all layers
    row_tokens: int  # the longest input that cannot be split
    typical_tokens: int  # the largest micro-batch when memory is plentiful
    min_cache_tokens: int = 0
    max_cache_tokens: int = 0
    is_padded: bool = False


class ActivationPolicy(NamedTuple):
    """What a forward pass does with its activations."""

    recomputed: int = 0  # the number of layers, counted from the first
    keeps_attention: bool = False
    offloads: bool = False

    def describe(self, layers: int) -> str:
        """Return the policy in words, for a model with this many layers."""
        exception = " except attention" if self.keeps_attention else ""
        parts = [f"{self.recomputed} of {layers} layers recomputed{exception}"] if self.recomputed else []
        return " and ".join([*parts, "activations offloaded"] if self.offloads else parts) or "all layers kept"


@dataclass(frozen=True)
class ActivationPlan:
    """Gives the fastest activation policy that fits `budget` bytes, for a pass of any length."""

    needs: MemoryNeeds
    budget: int
    recomputes: bool | str | None = None  # True, False or "selective"; None leaves it to the plan
    offloads: bool | None = None

    @property
    def free_bytes(self) -> int:
        return self.budget - sum(self.needs.fixed.values())

    @property
    def max_tokens(self) -> int:
        """Return the tokens that fit with the fastest policy. More micro-batches cost less than recomputation does."""
        return max(self.free_bytes // self.activation_bytes(1, self._policies()[0]), 1)

    @property
    def cache_tokens(self) -> int:
        return max(self.free_bytes // 2 // self.needs.cache_bytes, 1)  # the other half is for the prefill

    @property
    def fits(self) -> bool:
        """Return whether the smallest plan is within the budget."""
        return sum(self.breakdown(1).values()) <= self.budget

    def activation_policy(self, tokens: int) -> ActivationPolicy:
        """Return the fastest policy that fits, or else the smallest."""
        policies = self._policies()
        fitting = (policy for policy in policies if self.activation_bytes(tokens, policy) <= self.free_bytes)
        return next(fitting, policies[-1])

    def activation_bytes(self, tokens: int, policy: ActivationPolicy) -> int:
        """Return the peak size of the activations in a pass over `tokens`."""
        needs = self.needs
        checkpoint_bytes = needs.hidden_bytes * (2 if policy.keeps_attention else 1)
        saved = (needs.layers - policy.recomputed) * needs.saved_bytes + policy.recomputed * checkpoint_bytes
        # A layer in backward holds its activations, and as much again in gradients and temporaries.
        return tokens * ((0 if policy.offloads else saved) + 2 * needs.working_bytes)

    def breakdown(self, micro_batch_tokens: int) -> dict[str, int]:
        """Return the bytes at the peak, by use. The sampler's cache and the activations never exist together."""
        needs = self.needs
        passes = (min(micro_batch_tokens, needs.typical_tokens), needs.row_tokens)
        activations = max(self.activation_bytes(tokens, self.activation_policy(tokens)) for tokens in passes)
        cache = needs.cache_bytes * max(min(needs.max_cache_tokens, self.cache_tokens), needs.min_cache_tokens)
        return needs.fixed | ({"activations": activations} if activations >= cache else {"sampler's cache": cache})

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
            "train a LoRA adapter": parts.get("optimizer", 0) > parts.get("weights", 0),
        }
        sizes = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size)
        problem = f"The run needs at least {gigabytes(sum(parts.values()))} ({sizes})"
        remedies = "; ".join([*filter(advice.get, advice), "use a smaller model"])
        raise InputError(f"{problem}, but the budget is {gigabytes(self.budget)}. What would help: {remedies}.")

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

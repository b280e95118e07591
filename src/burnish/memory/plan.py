"""The fastest way to run that fits a budget. It follows from sizes alone, so that runs are repeatable."""

from dataclasses import dataclass
from typing import NamedTuple

from burnish.utils.errors import InputError

_LAYERS_AT_WORK = 2  # a layer in backward holds its activations, and as much again in gradients and temporaries


@dataclass(frozen=True)
class MemoryNeeds:
    fixed: dict[str, int]  # bytes, by what they hold
    layers: int
    layer: int  # bytes that a layer keeps for a token
    stream: int  # bytes of a token's input to a layer, and of its attention's output
    cache: int  # bytes of a token's keys and values in all layers
    row_tokens: int  # the most that cannot be cut
    likely_tokens: int  # the most in a micro-batch when memory is no concern
    least_cached: int = 0  # tokens in the sampler's cache for one prompt, and for a whole round
    most_cached: int = 0
    remade: int = 0  # bytes for a token that a fused layer does not keep, but makes again in backward


class ActivationPolicy(NamedTuple):
    """What a forward pass does with its activations."""

    recomputed: int = 0  # the first layers
    keeps_attention: bool = False
    offloads: bool = False

    def describe(self, layers: int) -> str:
        parts = [f"{self.recomputed} of {layers} layers recomputed" + " except attention" * self.keeps_attention]
        return (
            " and ".join(parts * bool(self.recomputed) + ["activations offloaded"] * self.offloads) or "all layers kept"
        )


@dataclass(frozen=True)
class ActivationPlan:
    needs: MemoryNeeds
    budget: int
    recomputes: bool | str | None = None  # true, false or "selective"; None leaves it to the plan
    offloads: bool | None = None

    @property
    def room(self) -> int:
        return self.budget - sum(self.needs.fixed.values())

    @property
    def fitting_tokens(self) -> int:
        """In a micro-batch with the fastest treatment. More micro-batches cost less than recomputing does."""
        return max(self.room // self.activation_bytes(1, self._ladder()[0]), 1)

    @property
    def cached_tokens(self) -> int:
        return max(self.room // 2 // self.needs.cache, 1)  # the other half is for the prefill

    def activation_policy(self, tokens: int) -> ActivationPolicy:
        """The fastest that fits, or else the smallest."""
        ladder = self._ladder()
        return next((each for each in ladder if self.activation_bytes(tokens, each) <= self.room), ladder[-1])

    def activation_bytes(self, tokens: int, activation_policy: ActivationPolicy) -> int:
        needs = self.needs
        saved = (
            needs.layers - activation_policy.recomputed
        ) * needs.layer + activation_policy.recomputed * needs.stream
        saved += activation_policy.recomputed * needs.stream * activation_policy.keeps_attention
        return tokens * (saved * (not activation_policy.offloads) + _LAYERS_AT_WORK * (needs.layer + needs.remade))

    def breakdown(self, micro_batch_tokens: int) -> dict[str, int]:
        """Bytes at the peak. The sampler's cache and the activations never exist together."""
        needs = self.needs
        passes = (min(micro_batch_tokens, needs.likely_tokens), needs.row_tokens)
        activations = max(self.activation_bytes(tokens, self.activation_policy(tokens)) for tokens in passes)
        cache = needs.cache * max(min(needs.most_cached, self.cached_tokens), needs.least_cached)
        return needs.fixed | ({"activations": activations} if activations >= cache else {"sampler's cache": cache})

    @property
    def fits(self) -> bool:
        return sum(self.breakdown(1).values()) <= self.budget

    def check(self) -> None:
        if self.fits:
            return
        parts = self.breakdown(1)
        advice = ["raise memory_budget if there is more memory"]
        if self.room > 0:
            advice.append("use shorter rows or samples")
            advice += ["leave activation_checkpointing on auto"] * (self.recomputes not in (None, True))
            advice += ["allow activation_offloading"] * (self.offloads is False)
        if parts.get("optimizer", 0) > parts.get("weights", 0):
            advice.append("train a LoRA adapter")
        as_list = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size)
        raise InputError(
            f"The run needs at least {gigabytes(sum(parts.values()))} ({as_list}), but the budget is "
            f"{gigabytes(self.budget)}. What would help: {'; '.join(advice)}; use a smaller model."
        )

    def _ladder(self) -> list[ActivationPolicy]:
        """The treatments that the settings allow, from the fastest to the smallest."""
        layers, offloads = self.needs.layers, bool(self.offloads)
        if self.recomputes is None:
            ladder = [ActivationPolicy(count, count > 0, offloads) for count in range(layers + 1)]
            ladder += [ActivationPolicy(layers)] * (not offloads)
        else:
            ladder = [ActivationPolicy(layers * bool(self.recomputes), self.recomputes == "selective", offloads)]
        smallest = (
            ActivationPolicy(layers, True, True) if self.recomputes is None else ladder[0]._replace(offloads=True)
        )
        return ladder + [smallest] * (self.offloads is None)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"

"""The states of a model's recurrent and convolutional layers, one for each slot of the engine."""

from collections.abc import Hashable, Mapping

from torch import Tensor, nn

from burnish.models.mixers import Mixer, States

Snapshot = dict[nn.Module, States]  # one sequence's, by mixer


class StateSlots:
    """A running sequence's slot holds the state after its cached tokens. `shapes` are the states of any one row."""

    def __init__(self, shapes: Mapping[nn.Module, States], slots: int) -> None:
        self._pools = {
            module: {key: state.new_zeros(slots, *state.shape[1:]) for key, state in states.items()}
            for module, states in shapes.items()
        }
        # Samples are admitted in order, so only the last prompt can have some that still wait.
        self.last_prompt: dict[Hashable, Snapshot] = {}

    def __bool__(self) -> bool:
        return bool(self._pools)

    def step(self, mixer: Mixer, hidden: Tensor, slots: Tensor) -> Tensor:
        """Run one token [rows, width] of the sequence in each of the `slots` [rows]."""
        pools = self._pools[mixer.module]
        states = {key: pool.index_select(0, slots) for key, pool in pools.items()}
        output = mixer(hidden[:, None], states)
        for key, pool in pools.items():
            pool.index_copy_(0, slots, states[key].to(pool.dtype))
        return output[:, 0]

    def extend(self, mixer: Mixer, hidden: Tensor, slot: int) -> Tensor:
        """Run several tokens [tokens, width] of the sequence in `slot`."""
        states = self._read(mixer.module, slot)
        output = mixer(hidden[None], states)
        self.write(mixer.module, slot, states)
        return output[0]

    def write(self, module: nn.Module, slot: int, states: States) -> None:
        """Set one mixer's states in a slot. Empty ones are those before the first token."""
        for key, pool in self._pools[module].items():
            pool[slot] = states[key][0] if states else 0

    def snapshot(self, slot: int) -> Snapshot:
        return {module: self._read(module, slot) for module in self._pools}

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        for module in self._pools:
            self.write(module, slot, snapshot.get(module, {}))

    def _read(self, module: nn.Module, slot: int) -> States:
        return {key: pool[slot : slot + 1].clone() for key, pool in self._pools[module].items()}

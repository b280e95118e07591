"""Which sequences run in a step, and which pages of the KV cache they hold. Only sizes decide, never timing."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from burnish.kernels.paged import PAGE_SIZE
from burnish.rollout.sequence import SequenceState


class PageAllocator:
    """Hands out pages from 1 to `capacity`, and new ones only when all earlier ones are in use.

    A prompt's page can be found by its contents and the page before it, also once it is free, until it is reused.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.highest = capacity, 0
        self._users: Counter[int] = Counter()
        self._free: list[int] = []
        self._unused: dict[int, None] = {}  # free pages that can be found, the oldest first
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    def find(self, contents: Iterator[Hashable]) -> list[int]:
        """Return the longest chain of pages that begins with these contents."""
        pages = [0]
        while page := self._by_key.get((pages[-1], next(contents, None))):
            pages.append(page)
        return pages[1:]

    def count_free(self, pages: list[int]) -> int:
        return sum(page in self._unused for page in pages)

    def share(self, pages: list[int]) -> None:
        self._users.update(pages)
        for page in pages:
            self._unused.pop(page, None)

    def allocate(self, key: tuple[int, Hashable] | None = None) -> int:
        """Return a free page. With a `key`, which is the page before it and its contents, it can be found."""
        if self._free:
            page = self._free.pop()
        elif self._unused:
            page = next(iter(self._unused))
            del self._by_key[self._keys.pop(page)]
        else:
            page = self.highest = self.highest + 1
        self.share([page])
        if key is not None:
            self._by_key[key], self._keys[page] = page, key
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A page must be reused before the one that its key names.
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._unused[page] = None
                else:
                    self._free.append(page)


class Admission(NamedTuple):
    """A sequence that begins to run. Its tokens from `start` to the one before its last must be prefilled."""

    sequence: SequenceState
    start: int


class Scheduler:
    """Runs sequences in the order of their submission, as far as slots and pages allow.

    Pages are taken as tokens come. If they run out, paused sequences lose theirs, and then the latest running ones,
    which wait again and are prefilled anew.
    """

    def __init__(self, pages: int, slots: int) -> None:
        self.allocator = PageAllocator(pages)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._paused: dict[SequenceState, None] = {}
        self._free_slots = list(reversed(range(slots)))

    def add(self, sequence: SequenceState) -> None:
        """Queue a new sequence, or a paused one. That goes first, because it may still hold pages."""
        self._paused.pop(sequence, None)
        if sequence.pages:
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

    def schedule(self) -> tuple[list[Admission], list[SequenceState]]:
        """Return the sequences that begin, and all that decode a token. Those have a page for it."""
        has_preempted = False
        for sequence in self.running:
            if not _has_drawn_all(sequence) and len(sequence.pages) < sequence.pages_for(sequence.cached_tokens + 1):
                while sequence.pages and not self.allocator.available:
                    has_preempted |= self._evict(None)
                if sequence.pages:
                    sequence.pages.append(self.allocator.allocate())
        admitted = []
        while self.waiting and self._free_slots and not has_preempted and (admission := self._admit()):
            admitted.append(admission)
        return admitted, [sequence for sequence in self.running if not _has_drawn_all(sequence)]

    def finish(self, sequence: SequenceState) -> None:
        """End a sequence's turn. One that pauses keeps its pages."""
        self._stop(sequence)
        if not sequence.pauses:
            self.release(sequence)
        elif sequence.pages:
            self._paused[sequence] = None

    def rewind(self, sequence: SequenceState, tokens: int) -> None:
        """Keep no more than the first `tokens` of a paused sequence in the cache."""
        if tokens < sequence.shared_tokens:  # Others read the shared page in which it would go on.
            tokens = sequence.shared_tokens = tokens - tokens % PAGE_SIZE
        if tokens < sequence.cached_tokens:  # A recurrent state cannot go back.
            sequence.cached_tokens, sequence.states = tokens, None
        kept = -(-sequence.slot_of(tokens) // PAGE_SIZE)
        self.allocator.release(sequence.pages[kept:])
        del sequence.pages[kept:]

    def release(self, sequence: SequenceState) -> None:
        """Free the pages of a sequence that does not run."""
        self._paused.pop(sequence, None)
        self.allocator.release(sequence.pages)
        sequence.pages, sequence.cached_tokens, sequence.states = [], 0, None

    def _stop(self, sequence: SequenceState) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._free_slots.append(sequence.slot)
        else:  # It was preempted while its last token was on its way from the device.
            self.waiting.remove(sequence)

    def _evict(self, spared: SequenceState | None) -> bool:
        """Free the pages of the sequence that needs them least, and return whether it was running."""
        idle = (sequence for sequence in (*self._paused, *self.waiting) if sequence.pages and sequence is not spared)
        if (victim := next(idle, None)) is not None:
            self.release(victim)
            return False
        victim = self.running[-1]
        self._stop(victim)
        self.release(victim)
        self.waiting.appendleft(victim)
        return True

    def _admit(self) -> Admission | None:
        sequence, allocator = self.waiting[0], self.allocator
        found = [] if sequence.pages else allocator.find(_page_contents(sequence))
        total = sequence.pages_for(len(sequence.tokens))
        needed = total - len(sequence.pages) - len(found)
        # Each running sequence is left one more page, or admitting this one would soon preempt it.
        while needed + allocator.count_free(found) + len(self.running) > allocator.available:
            if self.running:
                return None
            self._evict(sequence)
        start = sequence.cached_tokens
        if not sequence.pages:
            allocator.share(found)
            sequence.pages, start = found, min(len(found) * PAGE_SIZE, sequence.shared_tokens)
            for contents in _page_contents(sequence, len(found)):
                sequence.pages.append(allocator.allocate((sequence.pages[-1] if sequence.pages else 0, contents)))
        sequence.pages += [allocator.allocate() for _ in range(total - len(sequence.pages))]
        sequence.cached_tokens, sequence.slot = len(sequence.tokens) - 1, self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        return Admission(sequence, start)


def _has_drawn_all(sequence: SequenceState) -> bool:
    """Its last token may still be on its way from the device."""
    return sequence.cached_tokens + 1 >= sequence.max_length


def _page_contents(sequence: SequenceState, first: int = 0) -> Iterator[Hashable]:
    """Yield the tokens of each shared page, with the images that begin in it. Different images have the same tokens."""
    for start in range(first * PAGE_SIZE, sequence.shared_tokens, PAGE_SIZE):
        stop = min(start + PAGE_SIZE, sequence.shared_tokens)
        yield *sequence.tokens[start:stop], *(span for span in sequence.request.images if start <= span.start < stop)

"""Tell from one batch size how each of a step's tensors would grow with it.

A tensor's *power* is 0 if it would not, 1 if in proportion, and 2 if as the square. Shapes alone
cannot say, since a layer is often as wide as the batch is long. So what is made from a batch grows
too, until a backward pass sums it into the shape of a weight.
"""

from collections.abc import Collection, Sequence

Shape = tuple[int, ...]


class Growth:
    def __init__(self, batches: Collection[int]) -> None:
        """`batches` are the sizes in which a step's samples come, such as a micro-batch's."""
        self._batches = {size for size in batches if size}
        self._of_weights: set[Shape] = set()
        self._of_activations: set[Shape] = set()
        self._columns: set[Shape] = set()  # a batch with a new second axis, and a new first one
        self._rows: set[Shape] = set()
        self._of_pairs: set[Shape] = set()  # where those two meet

    def note_fixed(self, shape: Shape) -> None:
        self._of_weights.add(_any_order(shape))

    def is_like_a_weight(self, shape: Shape) -> bool:
        return _any_order(shape) in self._of_weights

    def note_view(self, shape: Shape) -> None:
        """Of a tensor that grows, as in `x[:, None] - x[None]`."""
        if len(shape) > 1 and min(shape[:2]) == 1 and self._is_samples(count := max(shape[:2])):
            square = (count, count, *shape[2:])
            (self._rows if shape[0] == 1 else self._columns).add(square)
            if square in self._rows and square in self._columns:
                self._of_pairs.add(square)

    def of_stranger(self, shape: Shape) -> int:
        """For a tensor that was not seen being made from a batch."""
        leading = shape[:2] if len(shape) > 2 else shape[:1]  # a sequence may come first
        return int(not self._batches.isdisjoint(leading) and not self.is_like_a_weight(shape))

    def of_result(
        self, shape: Shape, sources: Sequence[int], in_backward: bool, may_sum_batch: bool
    ) -> int:
        """`sources` are the powers of the operation's inputs, other than lone numbers."""
        if not shape or (max(shape) <= 1 and 1 not in self._batches):
            return 0
        is_like_an_activation = _any_order(shape) in self._of_activations
        # A mean's gradient is as large as the activation, though made from a lone number.
        if not (any(sources) or (in_backward and is_like_an_activation)):
            return self.of_stranger(shape)
        is_passed_on = is_like_an_activation and set(sources) != {0} and not may_sum_batch
        if in_backward and self.is_like_a_weight(shape) and not is_passed_on:
            return 0
        if len(shape) > 1 and shape[0] == shape[1] and self._is_samples(shape[0]):
            is_reduced = 2 in sources and max(shape[2:], default=1) == 1
            if is_reduced or (may_sum_batch and not in_backward):  # or else as in `x @ x.T`
                self._of_pairs.add(shape)
            if shape in self._of_pairs:
                return 2
        if not in_backward:
            self._of_activations.add(_any_order(shape))
        return 1

    def _is_samples(self, count: int) -> bool:
        """Two views of each sample make a batch twice as long."""
        return count > 1 and any(count in (size, 2 * size) for size in self._batches)


def _any_order(shape: Shape) -> Shape:
    return tuple(sorted(size for size in shape if size != 1))

"""Follow changing floats through a call. They are ordinary floats, known by their identity."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from paceline.replay import kinds
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import is_called_by_user
from paceline.replay.scalars import Offer
from paceline.replay.tape import Ref


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.slots: dict[int, int] = {}  # by id; the recorder keeps the objects alive
        self.scripts_own: set[int] = set()  # slots that the script computed, and not torch
        self._constants: dict[int, float] = {}
        self._from_reads: set[int] = set()  # slots computed from a tensor's contents

    def constant(self, number: float) -> None:
        """This object also comes from somewhere that does not change."""
        self._constants[id(number)] = number
        self.pin(number)

    def source(self, number: float) -> None:
        """Make a float from outside the next input of the tape."""
        self.bind(number, self._recorder.add_input(number))

    def bind(self, number: float, slot: int) -> None:
        """From here on, this object stands for `slot`."""
        self._recorder.numbers[slot] = number
        if id(number) in self._constants:
            self._recorder.pin(slot)
        elif id(number) in self.slots:  # two origins that cannot be told apart must stay equal
            both = [Ref(slot), Ref(self.slots[id(number)])]
            self._recorder.pin(self._recorder.compute(operator.eq, both, True))
        else:
            self.slots[id(number)] = slot

    def pin(self, item: Any) -> None:
        if id(item) in self.slots:
            self._recorder.pin(self.slots[id(item)])

    def can_compute(self, operands: Sequence[Any]) -> bool:
        return any(id(item) in self.slots for item in operands) and all(
            type(item) in (int, bool) or kinds.is_float(item) for item in operands
        )

    def computed(self, function: Callable[..., Any], operands: Sequence[Any], result: Any) -> None:
        """A float is followed further. Anything else, such as a comparison, must not change."""
        args = [Ref(self.slots[id(item)]) if id(item) in self.slots else item for item in operands]
        if function in (min, max) and result is not None:  # which return one of their operands
            chosen = next(i for i, item in enumerate(operands) if item is result)
            self._recorder.pin(self._recorder.compute(_choice, [function, *args], chosen))
        elif not any(result is item for item in operands):
            slot = self._recorder.compute(function, args, result)
            if is_called_by_user(sys._getframe()):
                self.scripts_own.add(slot)
            if any(map(self._is_read, args)):
                self._from_reads.add(slot)
            if kinds.is_float(result):
                self.bind(result, slot)
                if slot not in self._from_reads:  # or Adam's corrections would be worked out twice
                    self._keep_real(function, args)
            else:
                self._recorder.pin(slot)

    def _is_read(self, arg: Any) -> bool:
        return type(arg) is Ref and (
            arg.slot in self._from_reads or arg.slot in self._recorder.read_at
        )

    def _keep_real(self, function: Any, args: list[Any]) -> None:
        """A negative base would make a power complex."""
        if function in (operator.pow, pow) and type(args[1]) is not int:
            self._recorder.pin(self._recorder.compute(_is_real_power, args, True))

    def offer(self, arguments: Sequence[Any]) -> Offer | None:
        """The changing floats among a torch call's arguments that their values identify."""
        offer = Offer()
        numbers = [item for item in arguments if type(item) is int or kinds.is_float(item)]
        lists = [list(item) for item in arguments if _is_float_list(item)]
        for number in numbers:
            if id(number) in self.slots and numbers.count(number) == 1:
                offer.single[float(number)] = self.slots[id(number)]
            else:
                self.pin(number)
        for values in lists:
            slots = [self.slots.get(id(item)) for item in values]
            if lists.count(values) > 1:
                for item in values:
                    self.pin(item)
            elif any(slot is not None for slot in slots):
                offer.lists.append((values, slots))
        return offer if offer.single or offer.lists else None

    def is_offered(self, item: Any) -> bool:
        """Whether `offer` takes care of this argument."""
        return kinds.is_float(item) or _is_float_list(item)


def _is_float_list(item: Any) -> bool:
    return type(item) in (list, tuple) and bool(item) and all(map(kinds.is_float, item))


def _is_real_power(base: float, exponent: float) -> bool:
    return not isinstance(base**exponent, complex)


def _choice(function: Callable[..., Any], *numbers: float) -> int:
    return function(range(len(numbers)), key=numbers.__getitem__)  # type: ignore[no-any-return]

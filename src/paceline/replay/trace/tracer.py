"""Follow one real call. The tracer only looks; the call runs as written."""

import dis
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from paceline.replay import compat, kinds, places, signals, skipping
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import INTERRUPTED, Refusal, Where, internal, is_users
from paceline.replay.scalars import Offer
from paceline.replay.tape import flatten
from paceline.replay.trace import frames, objects, opcodes
from paceline.replay.trace.shortcuts import SHORTCUTS
from paceline.replay.trace.state import State


class _Step(NamedTuple):
    handler: opcodes.Handler | None
    instruction: dis.Instruction
    depth: int
    successor: int | None  # the next instruction with a handler, unless a jump comes first


@dataclass(frozen=True)
class _Code:
    steps: dict[int, _Step]  # the instructions that have a handler, or follow one that has
    local_count: int
    is_users: bool
    is_generator: bool
    is_muted: bool  # neither it nor what it calls is part of the region
    catches: bool  # it is the script's, and handles exceptions


@functools.lru_cache(maxsize=4096)
def _prepared(code: CodeType, filename: str) -> _Code:
    steps: dict[int, _Step] = {}
    successor = None
    for offset, (instruction, depth) in reversed(frames.instructions(code).items()):
        name = instruction.opname
        jumps = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        if jumps or name.startswith(("RETURN", "RAISE", "RERAISE", "YIELD")):
            successor = None
        handler = opcodes.handler(instruction)
        steps[offset] = _Step(handler, instruction, depth, successor)
        successor = successor if handler is None else offset
    wanted, previous = {}, None
    for offset in sorted(steps):
        step = steps[offset]
        if step.handler or (previous is not None and opcodes.has_followed_result(previous)):
            wanted[offset] = step
        previous = step.instruction
    generator = bool(code.co_flags & inspect.CO_GENERATOR)
    count = len(frames.local_names(code))
    catches = is_users(filename) and frames.has_handler(code)
    is_muted = compat.is_operator_lookup(code) or code is compat.count_gpus_by_nvml.__code__
    return _Code(wanted, count, is_users(filename), generator, is_muted, catches)


class Tracer:
    def __init__(self, recorder: Recorder, state: State) -> None:
        self.recorder = recorder
        self.state = state
        self.new_cells: dict[int, Any] = {}
        self.passed: set[compat.Node] = set()  # nodes that a backward pass may have freed
        self.callees: set[CodeType] = set()
        self.catches = False  # whether any of the script's code in the call handles exceptions
        self.met_error = False  # in arithmetic on a changing float
        self.differentiates = self.accumulates = False  # by a backward pass inside the call
        self.custom_function: Where | None = None  # the last call of a custom autograd function
        self.current: Cursor | None = None
        self.silence: Callable[[], None] = lambda: None
        self._codes: dict[int, tuple[CodeType, _Code]] = {}
        state.where = self.where

    def forget(self) -> None:
        """Let go of the call's tensors now, and not when the garbage collector gets here."""
        self.current, self.silence = None, lambda: None
        for held in (self.new_cells, self.passed, vars(self.state.inputs), vars(self.state)):
            held.clear()

    def where(self) -> Where | None:
        user = self.current.user if self.current else None
        return (user.f_code.co_filename, user.f_lineno) if user else None

    @signals.deaf
    def stop(self, error: BaseException | None = None) -> None:
        """Get out of the way at once: what runs next may behave differently when watched."""
        if error is not None:
            refusal = internal(error)
            self.recorder.refuse(Refusal(refusal.reason, refusal.where or self.where()))
        if not self._is_recorder_counted():
            compat.remove_mode(self.recorder)
        self.silence()
        while self.current is not None:  # each refers to its frame, which refers back to it
            if frames.VERSION < (3, 12):
                self.current.frame.f_trace = None
            self.current = self.current.parent
        signals.watched.discard(threading.get_ident())
        if signals.waiting:
            signals.deliver()

    def _is_recorder_counted(self) -> bool:
        """By running code, which would fail if the mode that it then asks for had gone."""
        cursor = self.current
        while cursor is not None and compat.COUNT_MODES not in cursor.frame.f_code.co_names:
            cursor = cursor.parent
        return cursor is not None

    @signals.deaf
    def enter(self, frame: FrameType) -> "Cursor | None":
        if self.recorder.busy or self.recorder.refusal is not None:
            return None
        code = frame.f_code
        if self.current is not None and self.current.code.is_muted:
            return None
        try:
            if id(code) not in self._codes:
                self._meet(code)
            prepared = self._codes[id(code)][1]
            view = frames.Frame(frame, prepared.local_count)
            if id(code) in SHORTCUTS and SHORTCUTS[id(code)](self.state, view):
                return None
            self.current = Cursor(self, frame, prepared, view)
        except Exception as error:
            self.stop(error)
        return self.current

    def _meet(self, code: CodeType) -> None:
        if skipping.names_code(code):
            raise Refusal(f"calls {code.co_name}, which is skipped")
        if code is compat.WITHOUT_MODES:
            raise Refusal("formats a tensor as text, or turns off dispatch modes")
        if code is RemovableHandle.__init__.__code__:
            raise Refusal("registers a hook, as a module's backward hooks do too")
        if code is compat.count_gpus_by_nvml.__code__:  # muted, so its answer is guarded
            self.state.read(places.result(compat.count_gpus_by_nvml, (), {}))
        if self.current is not None:
            self.callees.add(code)
        prepared = _prepared(code, code.co_filename)
        self._codes[id(code)] = (code, prepared)
        self.catches |= prepared.catches
        for number in flatten(code.co_consts):
            if type(number) is float:
                self.state.numbers.constant(number)


class Cursor:
    """The tracer's place in one frame."""

    keywords: tuple[str, ...] = ()
    feeds_native = False  # whether native code gets what this instruction's callees return
    hides_arguments = False  # whether this call's arguments are still inside an iterator
    _top = 0
    _expected: int | None = None
    _then: Callable[[Any], Any] | None = None
    _operands: Sequence[Any] = ()
    _offer: Offer | None = None

    def __init__(self, tracer: Tracer, frame: FrameType, code: _Code, view: frames.Frame) -> None:
        self.tracer, self.state, self._recorder = tracer, tracer.state, tracer.recorder
        self.frame, self.code, self.view = frame, code, view
        self.wanted = {} if code.is_muted else code.steps
        self.parent = parent = tracer.current
        self.user: FrameType | None = frame if code.is_users else parent.user if parent else None
        if not code.is_muted:
            self._recorder.offer = None
            self._check_entry(frame.f_code)

    def _check_entry(self, code: CodeType) -> None:
        if not code.co_argcount or self.code.is_generator:
            return
        if code.co_name.startswith("__"):
            # No instruction names a special method that Python calls by itself.
            in_old_cell = frames.VERSION == (3, 10) and code.co_varnames[0] in code.co_cellvars
            first = (
                self.frame.f_locals[code.co_varnames[0]] if in_old_cell else self.view.argument(0)
            )
            self.state.lookup(self.state.class_of(first), code.co_name)
        if self.view.address(code.co_argcount - 1) == id(self.frame.f_back):
            raise Refusal(INTERRUPTED)  # a handler that was set past the `signal` module

    @signals.deaf
    def step(self, offset: int) -> None:
        if self._recorder.refusal is not None:
            return self.tracer.stop()
        if signals.waiting and signals.are_overdue():
            return self.tracer.stop(Refusal(INTERRUPTED))
        handler, instruction, depth, successor = self.wanted[offset]
        try:
            self._top = self.view.top(depth)
            if self._then is not None:
                then, self._then, self._operands = self._then, None, ()
                then(self.peek(1))
            if handler is not None:
                if self._expected is not None and self._expected != offset:
                    raise Refusal("ran instructions that Python did not report to the tracer")
                self._expected, self.feeds_native = successor, False
                handler(self, instruction)
        except BaseException as error:
            self.tracer.stop(error)
            if not isinstance(error, Exception):
                raise
        return None

    def leave(self, result: Any) -> None:
        if self._recorder.refusal is not None:
            return self.tracer.stop()
        parent = self.tracer.current = self.parent
        if parent is not None:
            self._recorder.offer = parent._offer
            if (self.code.is_generator or parent.feeds_native) and not self.code.is_muted:
                self._use(result)
        return None

    def fail(self) -> None:
        """An exception has no result to follow, so its operands must not change."""
        if self._offer is not None:
            for slot in self._offer.slots():
                self._recorder.pin(slot)
        self.tracer.met_error |= any(id(x) in self.state.numbers.slots for x in self._operands)
        self._use(self._operands)
        self._expected = self._then = self._offer = self._recorder.offer = None

    @signals.deaf
    def _use(self, item: Any) -> None:
        try:
            objects.use(self.state, item)
        except Exception as error:
            self.tracer.stop(error)

    def peek(self, depth: int) -> Any:
        return self.view.item(self._top - depth)

    def then(self, callback: Callable[[Any], Any], operands: Sequence[Any] = ()) -> None:
        """Call back with the result of the current instruction."""
        self._then, self._operands = callback, operands

    def require_arguments(self, callee: object) -> None:
        if self.hides_arguments:
            raise Refusal(f"unpacks an iterator into {callee}; unpack a list")

    def get_attribute(self, obj: Any, name: str) -> None:
        state = self.state
        if (id(obj), name) not in state.followed:
            objects.get_attribute(state, obj, name)
            if id(obj) in state.external:
                state.followed.add((id(obj), name))
        if name == "data" and kinds.is_tensor(obj):
            self.then(functools.partial(_mark_data, self._recorder))

    def offer(self, offer: Offer | None) -> None:
        """Let the recorder recognise changing floats in this instruction's operations."""
        if offer is None:
            return
        recorder = self._recorder
        self._offer = recorder.offer = offer
        start = len(recorder.used_numbers)

        def settle(result: Any) -> None:
            self._offer = recorder.offer = None
            used = set(recorder.used_numbers[start:])
            for slot in offer.slots():
                if slot not in used:
                    recorder.pin(slot)
            for slot in offer.single.values():
                if offer.taken.count(slot) > 1:
                    recorder.pin(slot)

        self.then(settle)

    def follow_read(self) -> None:
        """The float that this instruction reads from a tensor may change from call to call."""
        recorder = self._recorder
        start = len(recorder.expectations)

        def bind(result: Any) -> None:
            reads = recorder.expectations[start:]
            is_read = len(reads) == 1 and reads[0].slot in recorder.read_at
            if is_read and type(result) is float and kinds.same(reads[0].value, result):
                self.state.numbers.bind(result, recorder.expectations.pop().slot)
                recorder.pinned_reads -= 1

        self.then(bind)

    def follow_constructor(self, number: float, slot: int) -> None:
        """This instruction makes a tensor of a changing float."""
        recorder = self._recorder

        def replace(result: Any) -> None:
            recorder.make_variable(result, slot)
            recorder.used_numbers.append(slot)

        self.then(replace, [number])


def _mark_data(recorder: Recorder, result: Any) -> None:
    if kinds.is_tensor(result):
        recorder.mark_data(result)

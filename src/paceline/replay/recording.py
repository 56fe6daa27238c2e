"""Run one call as written while watching it, and turn what was seen into a `Recording`."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from paceline.replay import (
    casts,
    collectives,
    compat,
    guesses,
    kinds,
    lookahead,
    places,
    results,
    signals,
)
from paceline.replay.autograd import graph
from paceline.replay.garbage import no_collection
from paceline.replay.guards import Guards, Miss, grad_dtype, name_of
from paceline.replay.loans import Loans
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import Refusal, internal
from paceline.replay.signature import Arguments
from paceline.replay.tape import Tape
from paceline.replay.trace import events, frames
from paceline.replay.trace.state import State
from paceline.replay.trace.tracer import Tracer

_active: dict[int, Tracer] = {}  # by thread
_callees: weakref.WeakKeyDictionary[Guards, set[CodeType]] = weakref.WeakKeyDictionary()
_NO_LOANS = Loans()


@dataclass(frozen=True)
class Recording:
    tape: Tape
    guards: Guards
    lookaheads: list[lookahead.Lookahead]
    results: results.Results
    bumped: list[int]  # the inputs whose versions the call raised
    outline: list[Any] | None  # of the results' autograd graph, if there is one to rebuild
    spent: dict[int, list[int]]  # outputs whose graphs the call has freed, to those below each
    hooked: frozenset[int]  # the inputs that have gradient hooks
    overwritten: set[Hashable]  # places that it read as constants and then changed
    lent: dict[int, int]  # inputs that no guard supplies, to their indices among the loans
    drops_stores: bool  # whether it stored something in a loan, which a replay leaves out
    feeds_back: bool  # whether it may change a place that it read, and so what a next call reads
    differentiates: bool  # whether it makes a backward pass of its own
    accumulates: bool  # and one that adds to `.grad`
    met_error: bool  # whether its arithmetic on a changing float raised an error that it handled
    unpacked: dict[int, int] = field(default_factory=dict)  # slots that stand in for inputs
    packs: tuple[int, ...] = ()  # the inputs that those are cut from

    @property
    def parts(self) -> tuple["Recording", ...]:
        """Those with a tape each. A subclass may stand for several."""
        return (self,)

    def bind(self, arguments: Arguments) -> list[Any] | Miss:
        inputs = self.guards.bind(arguments)
        if isinstance(inputs, Miss):
            return inputs
        for check in self.lookaheads:
            try:
                failed = check.failure(inputs)
            except Exception:  # such as a division by zero, which the real call will raise
                return Miss(other=Refusal("computes with a number that is out of range"))
            if failed is not None:
                what = "a tensor" if check.reads_tensors else "a number"
                reason = f"depends on the exact value of {what} that keeps changing"
                return Miss(other=Refusal(reason, failed.where))
        return inputs


def interrupt(objection: Callable[[], Refusal | None], overrules: bool = False) -> None:
    """Refuse the call that is being recorded, if `objection`, which runs unwatched, has one.

    If it `overrules`, its reason is given in place of any earlier one.
    """
    if (tracer := _active.get(threading.get_ident())) is not None:
        recorder = tracer.recorder
        was_busy, recorder.busy = recorder.busy, True
        refusal = objection()
        recorder.busy = was_busy
        if refusal is not None:
            recorder.refusal = None if overrules else recorder.refusal
            tracer.stop(refusal)


def is_going_well() -> bool:
    """Whether this thread is recording a call, and has not refused it."""
    tracer = _active.get(threading.get_ident())
    return tracer is not None and tracer.recorder.refusal is None


def tested(test: Callable[[Any], bool], number: Any) -> bool:
    """For Paceline's own code, which is not traced. If the number changes, replays test it too."""
    answer = bool(test(number))
    if is_going_well():
        numbers = _active[threading.get_ident()].state.numbers
        if numbers.can_compute([number]):
            numbers.computed(test, [number], answer)
    return answer


@contextlib.contextmanager
def unwatched(arguments: Iterable[Any]) -> Iterator[None]:
    """For code whose operations depend on `arguments` alone. Only those are recorded."""
    tracer = _active[threading.get_ident()]
    was_busy, tracer.recorder.busy = tracer.recorder.busy, True
    try:
        for argument in arguments:
            tracer.state.numbers.pin(argument)
        yield
    finally:
        tracer.recorder.busy = was_busy


def is_guarded(code: CodeType) -> bool:
    """Whether a living recording has called it, and so would notice if its function got another."""
    return any(code in called for called in list(_callees.values()))


def reset() -> None:
    """Every recording so far is void, even one that is yet to be collected."""
    _callees.clear()


def obstacle() -> Refusal | None:
    """Why nothing can be recorded or replayed just now, if so."""
    tracer, monitoring = sys.gettrace(), getattr(sys, "monitoring", None)
    is_traced = tracer is not None and not type(tracer).__module__.startswith("coverage")
    if is_traced or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        return Refusal("runs under a debugger or another tracer")
    if not frames.supported():
        return Refusal("runs on a Python build whose frames Paceline cannot read")
    return None


def record(
    call: Callable[[], Any],
    root: Any,
    arguments: Arguments,
    changing: frozenset[Hashable],
    loans: Loans = _NO_LOANS,
) -> tuple[Any, Recording | Refusal]:
    """The call's result, and its recording. An exception from the call passes through."""
    recorder = Recorder()
    state = _state(recorder, arguments, root, changing)
    if isinstance(state, Refusal):
        return call(), state
    tracer = Tracer(recorder, state)
    settings = compat.settings()
    if not isinstance(root, torch.optim.Optimizer):
        casts.clear()  # a cached cast would be a tensor from nowhere
    with no_collection(), contextlib.ExitStack() as cleanup:
        cleanup.callback(tracer.forget)
        _active[threading.get_ident()] = tracer
        try:
            signals.watched.add(threading.get_ident())
            # A backward pass inside the call stays on this thread, where the tracer is.
            with torch.autograd.set_multithreading_enabled(False), recorder:
                returned = events.watch(tracer, call)
        finally:
            signals.watched.discard(threading.get_ident())
            del _active[threading.get_ident()]
        try:
            if recorder.refusal is None and compat.settings() != settings:
                raise Refusal("leaves one of torch's modes changed")
            recorder.tape(())
            with compat.no_function_modes():
                return returned, _assemble(returned, tracer, arguments, loans)
        except Exception as error:
            return returned, internal(error)


def _state(
    recorder: Recorder, arguments: Arguments, root: Any, changing: frozenset[Hashable]
) -> State | Refusal:
    try:
        with compat.no_function_modes():
            return State(recorder, arguments, root, changing)
    except Exception as error:
        return internal(error)


def _assemble(returned: Any, tracer: Tracer, arguments: Arguments, loans: Loans) -> Recording:
    state, recorder = tracer.state, tracer.recorder
    state.finish()
    lent, drops_stores = loans.positions(state), loans.drop_writes(state)
    overwritten, feeds_back = _overwritten(state), _feeds_back(state)
    made, real = results.describe(returned, state, recorder, lent)
    tape = recorder.tape(made.slots)
    recorder.borrowed.check(tape, state.arrays())
    # One replica's wrong guess could not take back what the others have done by then.
    options = (state.inputs.sources, made.stored_numbers, loans is _NO_LOANS)
    # Any caller may have a handler. Torch's arithmetic, such as Adam's, is too much to do twice.
    fallible = guesses.fallible(tape)
    if not tracer.catches:
        fallible &= state.numbers.scripts_own
    tape, checks = lookahead.plan(tape, recorder, *options, fallible=fallible)
    if tracer.catches and (op := tape.rejecting_on_host()) is not None:
        raise Refusal(f"handles exceptions, and its {op.name} on the CPU could raise one")
    bumped = _bumped(state)
    outline, spent = _gradients(real, made, tracer)
    hooked = _hooked(state) if outline and len(real) > 1 else frozenset()
    loans.drop_reads(state, lent)
    guards = Guards(state, arguments, tape)
    _callees[guards] = tracer.callees
    effects = (lent, drops_stores, feeds_back, tracer.differentiates, tracer.accumulates)
    return Recording(
        tape,
        guards,
        checks,
        made,
        bumped,
        outline,
        spent,
        hooked,
        overwritten,
        *effects,
        tracer.met_error,
    )


def _overwritten(state: State) -> set[Hashable]:
    tokens: set[Hashable] = set()
    for token, (target, where) in state.writes.items():
        if token in state.reads:
            old, new = state.reads[token].value, target.place.value()
            if type(old) is int and type(new) is int and old != new:
                raise Refusal(f"counts in Python ({name_of(target.place)})", where)
            tokens |= places.inputs_for(target.place, old, new) or set()
    return tokens


def _feeds_back(state: State) -> bool:
    fetched = {item.place.token() for item in state.inputs.sources.fetched}
    for token, (target, _) in state.writes.items():
        new, read = target.place.value(), state.reads.get(token)
        is_constant = id(new) not in state.numbers.slots
        if token in fetched or (read and not (is_constant and kinds.same(read.value, new))):
            return True
    return False


def _bumped(state: State) -> list[int]:
    inputs, bumped = state.inputs, []
    for position, (item, version) in enumerate(zip(inputs.items, inputs.versions, strict=True)):
        if version is not None and compat.version(item) != version:
            edge = inputs.edges[position]
            if item.grad_fn is not (edge and edge[0]):
                raise Refusal("changes a tensor from outside in place while it needs a gradient")
            bumped.append(position)
    return bumped


def _gradients(
    real: list[Tensor], made: results.Results, tracer: Tracer
) -> tuple[list[Any] | None, dict[int, list[int]]]:
    inputs = tracer.state.inputs
    needy = [tensor for tensor in real if tensor.requires_grad]
    if not needy:
        return None, {}
    outside = {edge: position for position, edge in enumerate(inputs.edges) if edge is not None}
    if tracer.passed and (spent := _spent(needy, made, tracer, outside)):
        return None, spent

    def position_of(edge: compat.Edge) -> int | None:
        if edge in outside:
            return outside[edge]
        if collectives.is_foreign(edge[0]):
            name = type(edge[0]).__name__.removesuffix("Backward")
            reason = f"uses the custom autograd function {name}, whose backward is Python"
            raise Refusal(reason, tracer.custom_function)
        if type(edge[0]) is not compat.AccumulateGrad:
            return None
        position = inputs.position(edge[0].variable)
        if position is None:
            raise Refusal("makes a new leaf tensor that needs a gradient")
        if grad_dtype(edge[0].variable) != edge[0].variable.dtype:  # a template would round to it
            raise Refusal("needs the gradient of a tensor whose `grad_dtype` is not its type")
        return position

    return graph.outline(real, position_of), {}


def _spent(
    needy: list[Tensor], made: results.Results, tracer: Tracer, outside: Container[compat.Edge]
) -> dict[int, list[int]]:
    """`Recording.spent`, oldest first. It must be all of the outputs or none."""
    needy = sorted(needy, key=lambda tensor: compat.sequence_nr(graph.edge(tensor)[0]))
    edges = list(map(graph.edge, needy))
    # A whole step often returns its loss's terms. A later pass to those raises.
    targets = set() if tracer.accumulates else set(edges)
    states = {graph.is_spent(edge, tracer.passed, outside, targets) for edge in edges}
    if states == {False}:
        return {}
    slots = [tracer.recorder.slot_of(tensor) for tensor in needy]
    if states != {True} or not set(slots) <= set(made.slots):
        raise Refusal("calls backward and also returns a tensor that still needs a gradient")
    outputs = {made.slots.index(slot): edge for slot, edge in zip(slots, edges, strict=True)}
    spent = {}
    for index, edge in outputs.items():
        below = {at for node in graph.nodes([edge], outside) for at in graph.successors(node)}
        spent[index] = [other for other, at in outputs.items() if at in below]
    return spent


def _hooked(state: State) -> frozenset[int]:
    """With several results, a hooked parameter must be reachable from just the right ones."""
    hooked = set()
    for position, tensor in state.inputs.sources.known.items():
        if tensor.requires_grad:
            place = places.field(tensor, compat.TENSOR_HOOKS)
            if state.read(place) is not None:
                hooked.add(position)
    return frozenset(hooked)

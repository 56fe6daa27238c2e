"""Forward, backward and the optimizer."""

import functools
import sys
from collections.abc import Hashable
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.observe import sites, waits
from paceline.observe.observer import Observer
from paceline.observe.probes.base import RAISED, End, Probes
from paceline.observe.probes.models import Layouts, Models, tensors_in
from paceline.observe.record import Activity
from paceline.observe.sites import Where
from paceline.observe.steps import Key
from paceline.replay import compat
from paceline.replay.patches import Function, Patches

_IN_GAP = ("script",)
_IN_GAP_OR_MODEL = ("script", "forward")  # a module may hold a whole training step
_MOST_OPTIMIZERS = 8
_MOST_CALLS = 12  # in a row, after which the rest are one span: a probe costs microseconds


class Compute(Probes):
    def __init__(self, observer: Observer, patches: Patches) -> None:
        super().__init__(observer, patches)
        self.exchanging: set[int] = set()  # DDP modules that will exchange at the next backward
        self._exchanged: dict[int, Where | None] = {}  # since the last update, and at which line
        self._models, self._layouts = Models(observer.setup), Layouts()
        self._updating: set[int] = set()  # replayed functions that hold a backward pass
        self._function: int | None = None

    def install(self) -> None:
        called = self.wrap(nn.Module.__call__, self._forward, is_model=True)
        self.patches.replace(nn.Module, "__call__", called)
        self.attach(torch.autograd, "backward", self._backward)
        self.attach(torch.autograd, "grad", functools.partial(self._backward, exchanges=False))
        self.attach(Optimizer, "__init__", self._new_optimizer)
        self.patches.wrap_steps(self._wrap_step)
        self.attach(torch.amp.GradScaler, "step", self._update)
        for owner, name in (
            (Optimizer, "zero_grad"),
            (nn.Module, "zero_grad"),
            (nn.utils, "clip_grad_norm_"),
            (nn.utils, "clip_grad_value_"),
            (torch.amp.GradScaler, "unscale_"),
            (torch.amp.GradScaler, "update"),
        ):
            self.attach(owner, name, self.span("optimizer", name, _IN_GAP), nn.utils.clip_grad)

    def install_keras(self) -> None:
        keras = sys.modules["keras"]
        if issubclass(keras.layers.Layer, nn.Module):
            called = self.wrap(keras.layers.Layer.__call__, self._forward, is_model=True)
            self.patches.replace(keras.layers.Layer, "__call__", called)
            base = sys.modules["keras.src.optimizers.base_optimizer"].BaseOptimizer
            self.attach(base, "__init__", self._new_optimizer)
            self.attach(base, "apply", self._update)
            for name in ("compute_loss", "compute_metrics"):
                trainer = sys.modules["keras.src.trainers.trainer"].Trainer
                self.attach(trainer, name, self.span("forward", name, _IN_GAP))

    def install_replay(self) -> None:
        """A replayed call never reaches a probe that is beneath replay's patch."""
        engine = sys.modules["paceline.replay.engine"].Engine
        self.patches.replace(engine, "call", self.wrap(engine.call, self._region, is_model=True))

    def _region(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        _, kind, root, _, arguments, keywords = args
        if kind == "module":
            return self._forward(arguments, keywords)
        if kind == "optimizer":
            return self._update(arguments, keywords)
        if not self.may_enter(_IN_GAP, works=True):
            return None
        name, self._function = getattr(root, "__name__", "function"), id(root)
        leave = self._call("step", name, id(root), None, (arguments, keywords), True)

        def end(result: Any) -> None:
            leave(result)
            if id(root) in self._updating:
                self.observer.finder.note_update(self.observer.timeline.step)

        return end

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        observer, module = self.observer, args[0]
        if compat.is_traced_by_torch():
            return None
        if observer.timeline.current[0] != "script":
            if self._layouts.looks_inside and self.may_enter(("forward",)):
                self._layouts.look_at(module, (args[1:], kwargs))
            return None
        has_weights = self._models.has_weights(module)
        if not self.may_enter(_IN_GAP, works=has_weights and not observer.timeline.step.forwards):
            return None
        name = type(module).__name__
        if not has_weights:
            return self._enter("forward", sites.here(), name) if observer.has_begun else None
        if args[1:] and "KerasTensor" in (type(args[1]).__name__, _first_type(args[1])):
            return None  # it is building a model, not running it
        trains = module.training and kwargs.get("training") is not False
        return self._call("forward", name, id(module), module, (args[1:], kwargs), trains)

    def _call(
        self, activity: Activity, name: str, root: int, module: Any, arguments: Any, trains: bool
    ) -> End:
        observer, path = self.observer, sites.path()
        observer.note_work()
        call: Hashable = (path, root)
        trains = trains and torch.is_grad_enabled()
        if observer.finder.ends_at_call(observer.timeline.step, call, trains):
            observer.end_step()
        step = observer.timeline.step
        if not step.forwards and not observer.finder.is_led(step):
            observer.sampler.loop = path
        observer.finder.note_call(
            step, call, trains, self._layouts.shape_of(root, module, arguments)
        )
        leave = self._enter(activity, path[0] if path else None, name)
        observer.in_model = not self._layouts.looks_inside

        def end(result: Any) -> None:
            leave(result)
            if observer.graphs.is_marking and torch.is_grad_enabled():
                for output in tensors_in(result):
                    observer.graphs.mark(output, path)

        return end

    def _enter(self, activity: Activity, where: Where | None, name: str) -> End:
        observer, timeline = self.observer, self.observer.timeline
        timeline.enter((activity, where, name))
        observer.in_model = True

        def leave(result: Any) -> None:
            step, observer.in_model = timeline.step, True
            observer.calls_in_a_row += 1
            # Only if something other than a model call is sure to end the step.
            will_end = observer.finder.is_led(step) or (step.expects_backward and observer.trains)
            if observer.calls_in_a_row >= _MOST_CALLS and will_end and activity == "forward":
                observer.lingers_at = timeline.depth
                return
            observer.in_model = False
            timeline.leave()

        return leave

    def _backward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], exchanges: bool = True
    ) -> End | None:
        observer = self.observer
        if not self._may_work():
            return None
        path = sites.path()
        observer.note_work()
        if observer.finder.ends_at_backward(observer.timeline.step, path):
            observer.end_step()
        observer.finder.note_backward(observer.timeline.step, path)
        root = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
        root = root[0] if isinstance(root, tuple | list) and root else root
        if observer.graphs.is_marking:
            observer.graphs.mark(root, path)
        where = path[0] if path else None
        observer.timeline.enter(("backward", where, ""))
        if exchanges and self.exchanging and (node := getattr(root, "grad_fn", None)):
            return self._exchange(node, where)
        return self.leave

    def _exchange(self, root: compat.Node, where: Where | None) -> End:
        """DDP waits for its buckets in a callback at the pass's end. Ours is queued before it."""
        observer, step = self.observer, self.observer.timeline.step
        step.synced_passes += 1
        if repeated := self.exchanging & self._exchanged.keys():
            step.extra_passes += 1
            step.extra_site = self._exchanged[min(repeated)]
        self._exchanged.update(dict.fromkeys(self.exchanging, where))
        self.exchanging.clear()
        computed: list[tuple[float, Any]] = []

        def mark() -> None:
            computed.append((perf_counter(), observer.guard(waits.gpu_event)))

        hook = root.register_prehook(lambda _: compat.after_backward_pass(mark))

        def end(result: Any) -> None:
            hook.remove()
            observer.timeline.leave()
            if computed and result is not RAISED:
                seconds = observer.timeline.since - computed[0][0]
                exchange: Key = ("communication", where, "DDP")
                step.move(("backward", where, ""), exchange, seconds)
                observer.waits.add(step, seconds, computed[0][1])

        return end

    def _new_optimizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        def end(result: Any) -> None:
            self.observer.note_set_up()
            groups = getattr(args[0], "param_groups", None)  # which Keras's lack
            rate = groups[0].get("lr") if groups else kwargs.get("learning_rate")
            is_usable = isinstance(rate, int | float) and 0 < rate < 1e6  # not a schedule
            if len(known := self.observer.setup.optimizers) < _MOST_OPTIMIZERS:
                known.setdefault(type(args[0]).__name__, float(rate or 0) if is_usable else None)

        return end

    def _update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if not self._may_work():
            return None
        observer = self.observer
        observer.note_work()
        observer.timeline.enter(("optimizer", sites.here(), type(args[0]).__name__))

        def end(result: Any) -> None:
            observer.timeline.leave()
            observer.finder.note_update(observer.timeline.step)
            self._exchanged.clear()

        return end

    def _wrap_step(self, step: Function) -> Function:
        """Lightning and LBFGS run the script's forward and backward inside `step`, as a closure."""

        def resume_script(args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
            if not self.may_enter(("optimizer",)):
                return None
            timeline = self.observer.timeline
            timeline.enter(("script", timeline.current[1], "closure"))
            timeline.step.in_closure = True
            return end_closure

        def end_closure(result: Any) -> None:
            self.observer.settle()
            self.observer.timeline.step.in_closure = False
            self.observer.timeline.leave()

        @functools.wraps(step)
        def with_closure(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                if callable(kwargs.get("closure")):
                    kwargs["closure"] = self.wrap(kwargs["closure"], resume_script)
                elif len(args) == 2 and callable(args[1]):
                    args = (args[0], self.wrap(args[1], resume_script))
            return step(*args, **kwargs)

        compat.hide_from_compiler(with_closure)
        return self.wrap(with_closure, self._update)

    def _may_work(self) -> bool:
        if self.observer.timeline.current[0] == "step" and self._function is not None:
            self._updating.add(self._function)
        if not self.may_enter(_IN_GAP_OR_MODEL, works=True):
            return False
        self.observer.settle()
        return True


def _first_type(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    return type(value[0]).__name__ if isinstance(value, tuple | list) and value else ""

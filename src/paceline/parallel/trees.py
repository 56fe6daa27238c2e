"""A replica's modules: what PyTorch's `replicate` would make, from a blueprint."""

import contextlib
import sys
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from paceline.parallel.blueprint import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    Blueprint,
    Tables,
    filled,
    is_keras,
)
from paceline.replay import compat, kinds
from paceline.replay.loans import Loans


class Tree:
    """The same module objects serve call after call, unless something else gets hold of one."""

    def __init__(self, blueprint: Blueprint, root: Any = None) -> None:
        """`root`, if given, is turned into the first module."""
        self._blueprint = blueprint
        self.modules: list[Any] = [object.__new__(part.cls) for part in blueprint.parts]
        if root is not None:
            object.__setattr__(root, "__class__", blueprint.parts[0].cls)
            self.modules[0] = root
        self.variables: dict[int, Tensor] = {}  # for `keras_variables`
        self._references: list[int] = []

    def dress(self, tensors: Sequence[Tensor], is_first: bool) -> None:
        """Give it the module's present attributes, and `tensors` in place of the sources."""
        for index, attributes in enumerate(self._blueprint.attributes):
            self._dress(index, attributes.copy(), {}, tensors)
        self._lend_variables(tensors, is_first)
        self._references = self._count_references()

    def undress(self) -> bool:
        """Let go of the call's tensors. False if that cannot be: a checkpoint, for one, runs the
        replica again during the backward pass. It then belongs to whoever holds it."""
        if self._count_references() != self._references:
            return False
        for module in self.modules:
            object.__setattr__(module, "__dict__", {})
        self.variables = {}
        return True

    @contextlib.contextmanager
    def staged(
        self, tensors: Sequence[Tensor], is_first: bool, guarded: dict[Hashable, Any]
    ) -> Iterator[Loans]:
        """Dress it in the blueprint's stage, for a recording. Where the first replica has the
        module's own tensors, they are no loans, and are guarded like anything else."""
        blueprint, objects = self._blueprint, list(self.modules)
        pairs = zip(tensors, blueprint.sources, strict=True)
        lent = [None if tensor is source else tensor for tensor, source in pairs]
        kept = [BUFFERS, *[PARAMETERS] * self._has_originals(tensors)] if is_first else []
        try:
            for index, stage in enumerate(blueprint.stage):
                tables = {name: blueprint.stage_tables[index][name] for name in kept}
                objects += self._dress(index, stage, tables, tensors)
            self._lend_variables(tensors, is_first)
            objects += [self.variables, *(tensor for tensor in lent if tensor is not None)]
            lasting = (table for tables in blueprint.stage_tables for table in tables.values())
            scratch = frozenset(map(id, [*blueprint.stage, *lasting]))
            yield Loans(lent, frozenset(map(id, objects)), scratch, guarded)
        finally:
            for index, module in enumerate(self.modules):
                stage = blueprint.stage[index]
                tables = {name: stage[name].copy() for name in (PARAMETERS, BUFFERS)}
                object.__setattr__(module, "__dict__", stage | tables)
                blueprint.reset_stage(index)

    def _has_originals(self, tensors: Sequence[Tensor]) -> bool:
        return self._blueprint.weights > 0 and tensors[0] is self._blueprint.sources[0]

    def _dress(
        self, index: int, own: dict[str, Any], tables: Tables, tensors: Sequence[Tensor]
    ) -> list[Any]:
        """Fill `own`. The result is the containers that this makes, which `tables` are not."""
        module, part = self.modules[index], self._blueprint.parts[index]
        parameters = filled(part.parameters, tensors)
        weights = {name: tensor for name, tensor in parameters.items() if tensor is not None}
        made: dict[str, Any] = {
            PARAMETERS: parameters,
            BUFFERS: filled(part.buffers, tensors),
            CHILDREN: filled(part.children, self.modules),
            compat.FORMER_PARAMETERS: OrderedDict(weights),
        }
        if not self._has_originals(tensors):  # copies are plain attributes, as in PyTorch
            own |= {name: parameters.pop(name) for name in weights}
        if issubclass(part.cls, nn.RNNBase):
            made |= {name: own[name].copy() for name in compat.RNN_LISTS}
        own |= {**made, **tables, compat.IS_REPLICA: True}
        object.__setattr__(module, "__dict__", own)
        if _minds_assignments(part.cls):
            for name, item in (made[CHILDREN] | weights | made[BUFFERS]).items():
                if item is not None:
                    setattr(module, name, item)
        return list(made.values())

    def _lend_variables(self, tensors: Sequence[Tensor], is_first: bool) -> None:
        # A frozen variable may be a statistic, which the first replica updates where it lies.
        sources = self._blueprint.sources
        self.variables = {
            id(variable): tensors[index]
            for variable, index in self._blueprint.variables
            if not is_first
            or (sources[index].requires_grad and tensors[index] is not sources[index])
        }

    def _count_references(self) -> list[int]:
        return [*map(sys.getrefcount, self.modules), *map(weakref.getweakrefcount, self.modules)]


@kinds.by_class
def _minds_assignments(cls: Any) -> bool:
    return cls.__setattr__ is not nn.Module.__setattr__ and not is_keras(cls)

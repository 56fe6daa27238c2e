"""A module tree as its replicas should see it, kept up to date at little cost."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline import keras_variables
from paceline.parallel.forms import Forms
from paceline.parallel.watch import Watch
from paceline.replay import compat, kinds
from paceline.replay.refusal import Refusal

Table = tuple[tuple[str, int | None], ...]  # names, with indices among the tensors or the modules
Tables = dict[str, dict[str, Any]]  # a module's parameters and buffers, by their attributes' names
PARAMETERS, BUFFERS, CHILDREN = compat.MODULE_TABLES
_TABLES = operator.itemgetter(*compat.MODULE_TABLES)


class Part(NamedTuple):
    """One module's place in the tree."""

    cls: Any
    parameters: Table
    buffers: Table
    children: Table


@dataclass(frozen=True)
class _Survey:
    parts: list[Part]  # the root comes first
    inner: list[nn.Module]  # all but the root, which must be free to die
    dictionaries: list[dict[str, Any]]  # of every module
    tables: list[Any]
    sources: list[Tensor]  # each distinct parameter, and then each distinct buffer
    weights: int  # how many are parameters
    variables: list[tuple[Any, int]]  # Keras's, with their indices among the sources

    def is_like(self, other: "_Survey") -> bool:
        def identities(survey: _Survey) -> list[Any]:
            return [*map(id, survey.inner), *((id(v), index) for v, index in survey.variables)]

        return self.parts == other.parts and identities(self) == identities(other)


class Blueprint:
    """`attributes` has each module's dictionary as of the last `update`.

    A replica that is being recorded borrows the dictionaries of `stage`, which otherwise hold the
    same. So its guards watch those, and a replay needs no modules at all.
    """

    def __init__(self, root: nn.Module) -> None:
        """Raises a `Refusal` for a tree that only PyTorch can copy."""
        survey = _survey(root)
        self.parts, self.weights, self.variables = survey.parts, survey.weights, survey.variables
        self._types = [part.cls for part in survey.parts[1:]]
        self.attributes: list[dict[str, Any]] = [{} for _ in self.parts]
        self.stage: list[dict[str, Any]] = [{} for _ in self.parts]
        self.stage_tables: list[Tables] = [{PARAMETERS: {}, BUFFERS: {}} for _ in self.parts]
        self._forms = Forms()
        self._adopt(survey)
        self.form = self._forms.of(self.sources)

    def update(self, root: nn.Module) -> bool:
        """Catch up with the tree. False if its shape has changed, which takes a new blueprint."""
        survey, count = self._survey, len(self.parts)
        changed = self._watch.changes()
        if (
            type(root) is self.parts[0].cls
            and vars(root) is survey.dictionaries[0]
            and list(map(type, survey.inner)) == self._types
            and all(map(operator.is_, map(vars, survey.inner), survey.dictionaries[1:]))
            and all(index < count and self._has_its_tables(index) for index in changed)
        ):
            for index in changed:
                self._copy(index)
        elif (now := _survey(root)).is_like(survey):
            self._adopt(now)
        else:
            return False
        self.form = self._forms.of(self.sources)
        return True

    def is_current(self) -> bool:
        """Whether its tensors still have the form that they had at the last `update`."""
        return self._forms.of(self.sources) is self.form

    def reset_stage(self, index: int) -> None:
        part, tables = self.parts[index], self.stage_tables[index]
        _become(tables[PARAMETERS], filled(part.parameters, self.sources))
        _become(tables[BUFFERS], filled(part.buffers, self.sources))
        _become(self.stage[index], {**self.attributes[index], **tables, compat.IS_REPLICA: True})

    def _adopt(self, survey: _Survey) -> None:
        self._survey, self.sources = survey, survey.sources
        variables = [vars(variable) for variable, _ in survey.variables]
        self._watch = Watch([*survey.dictionaries, *survey.tables, *variables])
        for index in range(len(self.parts)):
            self._copy(index)

    def _has_its_tables(self, index: int) -> bool:
        tables = self._survey.tables[3 * index : 3 * index + 3]
        return all(map(operator.is_, _TABLES(self._survey.dictionaries[index]), tables))

    def _copy(self, index: int) -> None:
        self.attributes[index] = self._survey.dictionaries[index].copy()
        self.reset_stage(index)


def filled(table: Table, items: Any) -> dict[str, Any]:
    return {name: None if index is None else items[index] for name, index in table}


def _become(dictionary: dict[str, Any], wanted: dict[str, Any]) -> None:
    """If it is so already, it keeps its stamp."""
    if list(dictionary) != list(wanted):
        dictionary.clear()
    dictionary.update(wanted)


def is_keras(cls: type) -> bool:
    layer = kinds.keras_layer()
    return layer is not None and issubclass(cls, layer)


def _survey(root: nn.Module) -> _Survey:
    modules = list(nn.Module.modules(root))
    for module in modules:
        _require_ordinary(module)
    dictionaries = list(map(vars, modules))
    tables = [table for dictionary in dictionaries for table in _TABLES(dictionary)]
    parameters, buffers = (
        {id(t): t for table in tables[kind::3] for t in table.values() if t is not None}
        for kind in (0, 1)
    )
    numbers = [
        {identity: index for index, identity in enumerate(identities, first)}
        for identities, first in (
            (parameters, 0),
            (buffers, len(parameters)),
            (map(id, modules), 0),
        )
    ]

    def numbered(table: dict[str, Any], number: dict[int, int]) -> Table:
        return tuple([(name, number.get(id(item))) for name, item in table.items()])

    parts = [Part(type(m), *map(numbered, _TABLES(vars(m)), numbers)) for m in modules]
    sources = [*parameters.values(), *buffers.values()]
    variables = _variables(modules, numbers[0])
    return _Survey(parts, modules[1:], dictionaries, tables, sources, len(parameters), variables)


def _variables(modules: list[nn.Module], numbers: dict[int, int]) -> list[tuple[Any, int]]:
    """Random seeds are not weights, and stay shared, or each replica would draw the same."""
    layers: list[Any] = [module for module in modules if is_keras(type(module))]
    found = {id(variable): variable for layer in layers for variable in layer.weights}
    for cls in set(map(type, found.values())):
        keras_variables.intercept(cls)
    indices = ((v, numbers.get(id(vars(v).get(compat.KERAS_VALUE)))) for v in found.values())
    return [(variable, index) for variable, index in indices if index is not None]


def _require_ordinary(module: Any) -> None:
    cls, name = type(module), type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise Refusal("holds TorchScript")
    if hasattr(cls, "__data_parallel_replicate__"):
        raise Refusal(f"holds a {name}, which has a replication callback")
    if not compat.is_copied_plainly(module) or kinds.native_base(cls) is not object:
        raise Refusal(f"holds a {name}, which is copied in its own way")
    if compat.is_compiled(module):
        raise Refusal("is under torch.compile, which Paceline leaves alone")
    if is_keras(cls) and not module.built:
        raise Refusal(f"holds a Keras {name} that is not built yet")

"""Calls into torch: the little that they do outside the operations that the recorder sees."""

from typing import TYPE_CHECKING, Any

from paceline.replay import compat, kinds, ops, places, scalars
from paceline.replay.autograd import graph
from paceline.replay.places import Target
from paceline.replay.refusal import Refusal
from paceline.replay.trace import objects

if TYPE_CHECKING:
    from paceline.replay.trace.tracer import Cursor

# They copy Python data into a tensor, reading any tensor within it out of the recorder's sight.
_CONSTRUCTORS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor", "new", "", "__call__"))
# These must be refused before they run. Under a recorder they would find the vectors too.
_OTHER_FORMULAS = frozenset(
    """linalg_svdvals linalg_eigvalsh linalg_eigvals linalg_cond linalg_matrix_rank
    nuclear_norm""".split()
)
_NORMS = frozenset(("linalg_norm", "linalg_matrix_norm"))  # likewise, for some orders
_QUANTILES = frozenset(("quantile", "nanquantile"))
# With a tensor as the second argument, they read it directly on the host.
_HOST_INDICES = frozenset(("tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu"))
# Whether a call of one of these is safe depends on its arguments, so they have to be seen.
CHECKED = frozenset(("requires_grad_", "detach_", "from_numpy")).union(
    _CONSTRUCTORS, _OTHER_FORMULAS, _NORMS, _QUANTILES, _HOST_INDICES
)


def operation(at: "Cursor", name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    state, everything = at.state, [*args, *kwargs.values()]
    _check(at, name, args, kwargs, everything)
    if name in ("item", "__float__"):
        at.follow_read()
    elif name in ("tensor", "as_tensor") and args and id(args[0]) in state.numbers.slots:
        at.follow_constructor(args[0], state.numbers.slots[id(args[0])])
        return
    offered = bool(state.numbers.slots) and scalars.passes_through(name)
    for item in everything:
        if not kinds.is_tensor(item):
            objects.use(state, item, pin=not (offered and state.numbers.is_offered(item)))
    if offered:
        at.offer(state.numbers.offer(everything))


def _check(
    at: "Cursor", name: str, args: list[Any], kwargs: dict[str, Any], everything: list[Any]
) -> None:
    if name in CHECKED:
        at.require_arguments(name or "a constructor")
    if name in _CONSTRUCTORS and any(map(_holds_tensors, everything)):
        raise Refusal("builds a tensor from a list of tensors; use torch.stack")
    if name in _OTHER_FORMULAS:
        raise Refusal(ops.other_formula(name))
    elif name in _NORMS and _is_of_singular_values(name, args, kwargs):
        raise Refusal(ops.other_formula("a spectral or nuclear norm"))
    elif name in _QUANTILES and _is_on_host(ops.argument(args, kwargs, 1, "q")):
        raise Refusal(f"uses {name} with a tensor q, whose range PyTorch checks on the host")
    elif name in _HOST_INDICES and any(map(_is_index, everything[1:2] or ())):
        raise Refusal(f"uses {name} with a tensor of sizes, which it reads on the host")
    elif name in ("__getitem__", "__setitem__"):
        check_index(args[1])
    elif name == "requires_grad_":
        objects.set_attribute(at.state, args[0], "requires_grad", [*everything, True][1])
    elif name == "detach_" and args[0].requires_grad:
        raise Refusal("detaches a tensor in place; use detach()")


def _is_of_singular_values(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    order = ops.argument(args, kwargs, 1, "ord")
    if not kinds.is_tensor(order) and order not in (2, -2, "nuc"):
        return False
    if name == "linalg_matrix_norm":
        return True
    dims = kwargs.get("axis", ops.argument(args, kwargs, 2, "dim"))
    if dims is None:
        return any(kinds.is_tensor(item) and item.dim() == 2 for item in (*args, *kwargs.values()))
    return isinstance(dims, list | tuple) and len(dims) == 2


def _is_on_host(item: Any) -> bool:
    return kinds.is_tensor(item) and bool(item.is_cpu)


def _is_index(item: Any) -> bool:
    return kinds.is_tensor(item) and not item.is_floating_point()


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(
        kinds.is_tensor(part) or _holds_tensors(part) for part in item
    )


def check_index(index: Any) -> None:
    if any(map(_holds_tensors, index if isinstance(index, tuple) else [index])):
        raise Refusal("indexes with a list of tensors; use torch.stack")


def backward(at: "Cursor", args: list[Any], kwargs: dict[str, Any]) -> None:
    """A backward pass inside the region, which reads hooks and `.grad` from C++."""
    _, roots, _, keeps_graph, _, wanted, *_ = args
    if not all(map(kinds.is_tensor, (*roots, *wanted))):
        raise Refusal("differentiates with respect to graph edges")
    state, tracer = at.state, at.tracer
    tracer.differentiates = True
    tracer.accumulates |= bool(kwargs.get("accumulate_grad"))
    nodes = graph.nodes([(root.grad_fn, 0) for root in roots if root.grad_fn is not None])
    outside = {edge[0] for edge in state.inputs.edges if edge is not None}
    if not outside.isdisjoint(nodes):
        raise Refusal("calls backward through operations that ran before it")
    if not keeps_graph:
        tracer.passed.update(nodes)
    leaves = [node.variable for node in nodes if type(node) is compat.AccumulateGrad]
    for leaf in (*leaves, *(root for root in roots if root.is_leaf)):
        if state.inputs.position(leaf) is None:
            tracer.recorder.slot_of(leaf)
            continue
        if not state.is_external(leaf):
            raise Refusal(f"calls backward into {state.inputs.origin(leaf)}")
        for name in (compat.TENSOR_HOOKS, compat.ACCUMULATION_HOOKS):
            hooks = state.read(places.field(leaf, name))
            if hooks:
                raise Refusal("calls backward into a parameter that has a hook")
            objects.measure(state, hooks)
        if kwargs.get("accumulate_grad"):
            place = places.field(leaf, "grad")
            state.read(place, moves=True)
            state.write(Target(place, places.store_field, leaf, "grad"))

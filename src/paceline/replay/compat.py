"""Every private torch name that Paceline uses. Checked against PyTorch 2.11 to 2.14."""

import contextlib
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._utils import ExceptionWrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import _functions as _module_functions
from torch.nn.parallel import _functions
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from paceline.replay import kinds

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame

T = TypeVar("T")
Node = Any  # a node of an autograd graph
Edge = tuple[Node, int]

# Operations

OpOverload = torch._ops.OpOverload
TensorBase = _C.TensorBase
foreach_copy = torch._foreach_copy_
raise_versions = _C._increment_version  # the tracer would follow the public function into this
foreach_mul, foreach_add = torch._foreach_mul, torch._foreach_add_
flatten, unflatten = _C._nn.flatten_dense_tensors, _C._nn.unflatten_dense_tensors
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
version: Callable[[Tensor], int] = attrgetter("_version")


def is_operator_lookup(code: CodeType) -> bool:
    """Whether torch runs this Python only to hand an operation to a dispatch mode."""
    if code.co_name == "__getattr__":
        return code.co_filename == torch._ops.__file__
    return code is torch._library.simple_registry.find_torch_dispatch_rule.__code__


# What `torch.cuda.is_available` asks, once Lightning is imported and until CUDA is in use.
count_gpus_by_nvml: Any = torch.cuda._device_count_nvml


def schema(op: Any) -> Any:
    return op._schema


def direct(op: Any) -> Callable[..., Any]:
    """The operation without its Python wrapper."""
    return op._op if isinstance(op, OpOverload) else op  # type: ignore[no-any-return]


@functools.cache
def is_composite(op: Any, on_gpu: bool) -> bool:
    """Whether `op` is merely other operations. Modes see those only in inference mode."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(
        _C._dispatch_has_kernel(op.name())
        and has("CompositeImplicitAutograd")
        and not has("CUDA" if on_gpu else "CPU")
        and not has("CompositeExplicitAutograd")
    )


def decompose(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether sizes, strides and bytes on a CPU or CUDA device say all about a tensor."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and _C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
    )


storage_id: Callable[[Tensor], int] = _C._storage_address  # that of its C++ `StorageImpl`
impl_address: Callable[[Tensor], int] = attrgetter("_cdata")  # that of its `TensorImpl`
is_view = TensorBase._is_view


def dispatch_keys(tensor: Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()  # type: ignore[no-any-return]


def reserve_storage_id(tensor: Tensor) -> object:
    """While the result lives no other storage gets this id, though the memory may be freed."""
    return StorageWeakRef(tensor.untyped_storage())


RELEASE_STORAGE_ID = StorageWeakRef.__del__


def metadata_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A C++ check of type, dtype, device, sizes, strides and `requires_grad`."""
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check  # type: ignore[no-any-return]


# Modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports Dynamo


push_mode = _C._push_on_torch_dispatch_stack
WITHOUT_MODES = inspect.unwrap(_python_dispatch._disable_current_modes).__code__
COUNT_MODES = _C._len_torch_dispatch_stack.__name__
set_grad_enabled = _C._set_grad_enabled
push_function_mode = _C._push_on_torch_function_stack
compiler_callback = _eval_frame.get_eval_frame_callback
set_compiler_callback = _eval_frame.set_eval_frame


def is_compiling() -> bool:
    return torch.compiler.is_dynamo_compiling() or compiler_callback() is not None


def remove_mode(mode: DispatchMode) -> bool:
    depth = _C._len_torch_dispatch_stack()
    is_on = depth > 0 and _C._get_dispatch_stack_at(depth - 1) is mode
    if is_on:
        _C._pop_torch_dispatch_stack(None)
    return bool(is_on)


@functools.cache
def leaves_versions_to_its_kernel(op: Any) -> bool:
    """As the `_foreach` operations do: their tensors' versions rise only by the steps inside."""
    if not (op._schema.is_mutable and _C._dispatch_has_kernel(op.name())):
        return False
    return not _C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")


@contextlib.contextmanager
def as_outside_modes(op: Any) -> Iterator[None]:
    """Inside a dispatch mode, torch ignores conjugate and negative bits, and raises no version."""
    keys, exclude = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.Conjugate, False),
        exclude(keys.Negative, False),
        exclude(keys.ADInplaceOrView, not leaves_versions_to_its_kernel(op)),
    ):
        yield


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """Run operations as a tape holds them: autocast and default devices are already applied."""
    grad = torch.is_grad_enabled()
    try:
        with _C._DisableAutocast(), _C.DisableTorchFunction():
            yield
    finally:
        set_grad_enabled(grad)


_CARRIER = torch.zeros(1, device="cpu")


def with_python_warnings(function: Callable[[], T]) -> T:
    """An operation called directly warns on stderr, unless one of torch's bindings is around it."""
    results: list[T] = []

    def call(element: float) -> float:
        results.append(function())
        return element

    _CARRIER.apply_(call)
    return results[0]


below_autograd = _C._AutoDispatchBelowADInplaceOrView
no_function_modes = _C.DisableTorchFunction

_SETTINGS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch.is_autocast_cache_enabled,
    *(
        functools.partial(getter, device)
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for device in ("cpu", "cuda")
    ),
    *(
        functools.partial(_C._get_fp32_precision_getter, backend, op)
        for backend in ("cuda", "mkldnn")
        for op in ("matmul", "conv", "rnn")
    ),
    *(
        getattr(_C, name)
        for name in (
            "_get_blas_preferred_backend",
            "_get_cublas_allow_bf16_reduced_precision_reduction",
            "_get_cublas_allow_fp16_accumulation",
            "_get_cublas_allow_fp16_reduced_precision_reduction",
            "_get_cudnn_benchmark",
            "_get_cudnn_depthwise_kernel",
            "_get_cudnn_deterministic",
            "_get_cudnn_enabled",
            "_get_cudnn_sdp_enabled",
            "_get_deterministic_algorithms",
            "_get_deterministic_algorithms_warn_only",
            "_get_deterministic_fill_uninitialized_memory",
            "_get_flash_sdp_enabled",
            "_get_linalg_preferred_backend",
            "_get_math_sdp_allow_fp16_bf16_reduction",
            "_get_math_sdp_enabled",
            "_get_mem_efficient_sdp_enabled",
            "_get_mkldnn_enabled",
        )
        if hasattr(_C, name)
    ),
)

_MODES = 8  # the first of them, which a tape has already applied


def settings() -> tuple[Any, ...]:
    """Every torch setting that chooses operations or kernels."""
    values = [get() for get in _SETTINGS]
    values += _C._get_sdp_priority_order()
    values += [getattr(mode, "device", None) for mode in _function_modes()]
    if torch.cuda.is_initialized():
        device = _C._cuda_getDevice()
        values += (device, current_stream(device))
    return tuple(values)


def kernel_settings() -> list[str]:
    """Those of them that are the same in any process, and at any point of a step."""
    return [str(get()) for get in _SETTINGS[_MODES:]]


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def interference() -> str | None:
    """What else is watching or transforming operations just now, if anything."""
    if _C._len_torch_dispatch_stack() or not all(map(is_default_device, _function_modes())):
        return "a torch dispatch or function mode"
    if _C._get_tracing_state() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return "a tracer"
    if is_transforming():
        return "torch.func or forward-mode differentiation"
    if _C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "saved-tensor hooks (activation checkpointing or offloading)"
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "the script's own CUDA graph capture"
    return None


def is_default_device(mode: object) -> bool:
    return type(mode) is DeviceContext


def autocast_is_caching() -> bool:
    return bool(_C._is_any_autocast_enabled()) and torch.is_autocast_cache_enabled()


def hide_from_compiler(function: Any, callees: bool = False) -> None:
    """Keep Dynamo from compiling this function's frame and, if asked, those that it calls."""
    actions = _eval_frame._FrameAction
    below = actions.SKIP if callees else actions.DEFAULT
    strategy = _eval_frame._FrameExecStrategy(actions.SKIP, below)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


# Modules


def _own_code(function: Any, name: str) -> CodeType | None:
    scope = getattr(function, "__globals__", {}).get("__name__")
    is_own = scope in ("torch.nn.modules.module", "torch.compiler")
    return function.__code__ if is_own and function.__code__.co_name == name else None


COMPILED_CALL, INNER_CALL = "_compiled_call_impl", "_call_impl"
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
MODULE_GLOBALS = vars(torch.nn.modules.module)
# Code that runs for every module. A function that someone has replaced is not torch's own.
PLUMBING = tuple(
    _own_code(getattr(owner, name), name)
    for owner, name in (
        (torch.nn.Module, "_wrapped_call_impl"),
        (torch.nn.Module, "_call_impl"),
        (torch.nn.Module, "__getattr__"),
        (torch.nn.Module, "named_modules"),
        (torch.compiler, "is_dynamo_compiling"),
    )
)


def is_compiled(module: torch.nn.Module) -> bool:
    forward = vars(module).get("forward")
    return module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")


def is_replica(module: torch.nn.Module) -> bool:
    return IS_REPLICA in vars(module)


# Observing

LoaderIterator: Any = dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"  # its method that draws the indices of a batch
FETCHERS: tuple[Any, ...] = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
DDP_BROADCAST = "_distributed_broadcast_coalesced"
PREPARE_PROFILER = "_prepare_trace"  # of the class that every kind of torch profiler comes to
FILE_WRITER = (_C, "PyTorchFileWriter")  # with which `torch.save` opens a file, unseen by Python


def sparse_bytes(tensor: Any) -> int:
    """Without coalescing it."""
    return int(tensor._values().nbytes + tensor._indices().nbytes)


def has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def is_profiling() -> bool:
    return bool(_C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def mute_profiler() -> None:
    """This thread's operations go unrecorded. Stopping would call CUDA, which a fork forbids."""
    _C._autograd._enable_record_function(False)


def is_traced_by_torch() -> bool:
    return _C._is_tracing() or torch.compiler.is_compiling()


def has_context(device: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(device))


# Replicas

IS_REPLICA, FORMER_PARAMETERS = "_is_replica", "_former_parameters"
RNN_LISTS = ("_flat_weights", "_flat_weights_names")  # which each replica has its own of
KERAS_VALUE = "_value"  # a Keras variable's tensor
Broadcast, Gather, Scatter = _functions.Broadcast, _functions.Gather, _functions.Scatter
_COPIED_PLAINLY = (
    torch.nn.Module._replicate_for_data_parallel,
    torch.nn.RNNBase._replicate_for_data_parallel,
)
# Their package hides these modules behind functions of the same names.
PARALLEL_MODULES: dict[str, Any] = {
    name: importlib.import_module(f"torch.nn.parallel.{name}")
    for name in ("data_parallel", "parallel_apply", "replicate")
}


def is_copied_plainly(module: torch.nn.Module) -> bool:
    return type(module)._replicate_for_data_parallel in _COPIED_PLAINLY


def failure(where: str) -> Callable[[], Any]:
    """Raises the current exception again later, as `parallel_apply` words it."""
    return ExceptionWrapper(where=where).reraise


# Ranks

SyncBatchNorm: Any = _module_functions.SyncBatchNorm
DDP_COLLECT_BUFFERS = "_assign_modules_buffers"
DDP_RUN_MODULE = "_run_ddp_forward"
REDUCER_CHECKS = ("_rebuild_buckets", "_check_reducer_finalized")
_REDUCER_ROUTINE = """prepare_for_forward prepare_for_backward get_backward_stats set_logger
    _get_zeros_like_grad_buckets _autograd_hook _set_ddp_runtime_logging_sample_rate"""
SET_DEFAULT_GROUP = "_update_default_pg"  # in `distributed_c10d`; it gets None at the end
has_rebuilt_buckets: Callable[[Any], bool] = attrgetter("_has_rebuilt_buckets")
ddp_parameters: Callable[[Any], list[Tensor]] = attrgetter("_module_parameters")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def reducer_class() -> Any:
    return _C._distributed_c10d.Reducer


def reducer_changes() -> list[tuple[Any, str]]:
    """The owner and name of each function that may change what a reducer does."""
    routine, cls = (*_REDUCER_ROUTINE.split(), *REDUCER_CHECKS), reducer_class()
    methods = [n for n in vars(cls) if n not in routine and not n.startswith(("__", "_pybind"))]
    hooks = [(dist, "_register_comm_hook"), (dist, "_register_builtin_comm_hook")]
    return [*hooks, *((cls, name) for name in methods)]


def only_averages(ddp: Any) -> bool:
    """Whether its reducer does nothing but add up each gradient's share, in a copy."""
    options = "find_unused_parameters static_graph gradient_as_bucket_view batched_grad_copy"
    extras = "mixed_precision buffer_hook _delay_all_reduce_params _use_python_reducer _comm_hooks"
    return not (
        any(getattr(ddp, name, None) for name in f"{options} {extras}".split())
        or ddp._join_config.enable
        or ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook")  # a built-in one
        or (hasattr(_C, "_distributed_rpc") and _C._distributed_rpc._is_current_rpc_agent_set())
    )


def ddp_buckets(ddp: Any) -> list[tuple[list[Tensor], Tensor]]:
    """Each one's parameters, and a new tensor like the one that is reduced."""
    return [(b.parameters(), b.buffer()) for b in ddp.reducer._get_zeros_like_grad_buckets()]


def mark_ready(reducer: Any, index: int) -> None:
    reducer._autograd_hook(index)


def gather_rows(rows: Tensor, row: Tensor, group: Any) -> None:
    """By the very collective that SyncBatchNorm uses."""
    if group._get_backend_name() == "gloo":
        dist.all_gather(list(rows.unbind()), row, group)
    else:
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(rows.view(1, -1), row, group)


def buckets_by_size(tensors: list[Tensor], limit: int) -> list[list[int]]:
    return list(_C._distributed_c10d._compute_bucket_assignment_by_size(tensors, [limit])[0])


# Autograd

TENSOR_HOOKS = "_backward_hooks"
ACCUMULATION_HOOKS = "_post_accumulate_grad_hooks"
LEAF_SEQUENCE_NR = 2**64 - 1
AccumulateGrad = _C._functions.AccumulateGrad
PythonNode = _C._FunctionBase
PYTHON_NODE_NAME = "torch._C._FunctionBase"
function_of: Callable[[Node], type] = attrgetter("_forward_cls")  # for such a node
Engine = _C._ImperativeEngine
current_node = _C._current_autograd_node
graph_is_kept = _C._autograd._get_current_graph_task_keep_graph
backward_wants_all = torch.autograd._is_checkpoint_valid  # as `backward()` without `inputs` does
next_sequence_nr = _C._autograd._get_sequence_nr
after_backward_pass: Any = torch.autograd.Variable._execution_engine.queue_callback
backward_pass_id = _C._current_graph_task_id  # -1 outside a backward pass


def bare_apply(function: Any) -> Any:
    """A custom function's `apply`, without the Python that looks for `torch.func`'s tensors."""
    return super(torch.autograd.Function, function).apply


def sequence_nr(node: Node) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def set_sequence_nr(node: Node, number: int) -> None:
    node._set_sequence_nr(number)


def will_execute(node: Node) -> bool:
    """Whether the running backward pass wants a gradient for `node`."""
    try:
        return _C._will_engine_execute_node(node)  # type: ignore[no-any-return]
    except RuntimeError:  # raised for the leaves whose gradients `autograd.grad` returns
        return True


def gradient_like(edge: Edge) -> tuple[list[int], torch.dtype, torch.device]:
    metadata = edge[0]._input_metadata[edge[1]]
    return metadata.shape, metadata.dtype, metadata.device


@kinds.by_class
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def is_freed(node: Node) -> bool | None:
    """Whether running it would fail for want of its saved tensors. None if it does not show."""
    if type(node) is AccumulateGrad:
        return False
    if "Backward" not in type(node).__name__ or isinstance(node, _C._FunctionBase):
        return None
    try:
        for name in _saved_names(type(node)):
            slot = getattr(node, name)  # this raises for a list, and unpacking does for the others
            if type(slot) is not tuple and slot.data is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def packed_by(node: Node) -> list[Any] | None:
    """What a node holds for its saved tensors. None if it hides them, as `CopySlices` does."""
    if "Backward" not in type(node).__name__:
        return None
    found = (getattr(node, name) for name in _saved_names(type(node)))
    slots = (slot for item in found for slot in (item if type(item) is tuple else [item]))
    return [slot.data for slot in slots if slot.data is not None]


def gradients(
    roots: Sequence[Edge], grads: Sequence[Tensor], leaves: Sequence[Edge], create_graph: bool
) -> tuple[Tensor | None, ...]:
    """`autograd.grad` between edges, on this thread, keeping the graph."""
    edge = torch.autograd.graph.GradientEdge
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.Variable._execution_engine.run_backward(  # type: ignore[no-any-return]
            tuple(edge(*root) for root in roots),
            tuple(grads),
            True,
            create_graph,
            tuple(edge(*leaf) for leaf in leaves),
            True,
            accumulate_grad=False,
        )


# vmap

_functorch = _C._functorch
_MOST_LEVELS = 64
Batches = list[tuple[Callable[..., Tensor], int, int]]  # how to add each, its dimension, its level
outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack
is_transformed = _functorch.is_functorch_wrapped_tensor


def is_transforming() -> bool:
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(_C._are_functorch_transforms_active()) or is_forward_mode


is_batched = _functorch.is_legacy_batchedtensor  # by `is_grads_batched`, which has its own vmap


def unbatched(tensor: Tensor) -> tuple[Tensor, Batches]:
    """The plain tensor inside a batched one."""
    batches: Batches = []
    while _functorch.is_batchedtensor(tensor):
        dim, level = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
        batches.append((_functorch._add_batch_dim, dim, level))
        tensor = _functorch.get_unwrapped(tensor)
    for level in reversed(range(_MOST_LEVELS)) if is_batched(tensor) else ():
        inner = torch._remove_batch_dim(tensor, level, 0, 0)  # empty if it lacks that level
        if inner.shape[0]:
            batches.append((torch._add_batch_dim, 0, level))
            tensor = inner
    return tensor, batches


def batched(tensor: Tensor, batches: Batches) -> Tensor:
    for add, dim, level in reversed(batches):
        tensor = add(tensor, dim, level)
    return tensor


# CUDA

_NOTHING = contextlib.nullcontext()


is_bad_fork = torch.cuda._is_in_bad_fork  # of a process that had used CUDA

# Behind `torch.cuda.synchronize`, which a CPU build lacks, and `torch.accelerator.synchronize`.
DEVICE_WAITS = ((_C, "_cuda_synchronize"), (_C, "_accelerator_synchronizeDevice"))


def current_stream(device: int) -> int:
    return _C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]


def on_device(device: int) -> Any:
    """`torch.cuda.device`, which is slow even when it has nothing to do."""
    return _NOTHING if _C._cuda_getDevice() == device else torch.cuda.device(device)


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it allocated."""
    storage = tensor.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return over(alias, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def over(
    storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, offset, shape, stride)


def clear_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def pool_is_unallocated(device: int, pool: Any) -> bool:
    return _C._cuda_checkPoolLiveAllocations(device, pool, set())  # type: ignore[no-any-return]


def abandon_pool(device: int, pool: Any) -> None:
    """Stop allocating from `pool` after a capture that could not be ended."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device, pool)
        _C._cuda_releasePool(device, pool)


def on_out_of_memory(observer: Callable[..., None]) -> None:
    _C._cuda_attach_out_of_memory_observer(observer)


# Tuning

BATCH_NORM = torch.ops.aten._native_batch_norm_legit
BATCH_NORM_EVAL = torch.ops.aten._native_batch_norm_legit_no_training.default


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Undo `below_autograd` and `as_recorded`, as a compiler expects."""
    keys = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_C._EnableTorchFunction())
        for key in keys:
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(getattr(_C.DispatchKey, key), False))
        yield


def compile_graph(graph: Any, inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., Any]:
    """For fixed shapes. Inductor uses its caches only where there is a shape environment."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with tracing(TracingContext(fakes)):
        compiled: Any = compile_fx(graph, inputs, config_patches=options, ignore_shape_env=True)
    return compiled  # type: ignore[no-any-return]


def progress_bar() -> tuple[Any, str, Any]:
    """Where the compiler finds tqdm, and what it takes if that is not installed."""
    from torch.hub import _Faketqdm

    return torch.fx.interpreter, "tqdm", _Faketqdm


def inductor_determinism() -> dict[str, bool]:
    return {"deterministic": True} if torch.are_deterministic_algorithms_enabled() else {}


def optimizer_updates(family: str) -> tuple[Any, list[str]]:
    """The module of `adam` or `sgd`, and the names of its functions that are not fused."""
    names = [f"_{kind}_tensor_{family}" for kind in ("single", "multi")]
    return sys.modules[f"torch.optim.{family}"], names


def fused_update(family: str) -> Callable[..., None]:
    return getattr(sys.modules[f"torch.optim.{family}"], f"_fused_{family}")  # type: ignore[no-any-return]


# Stalled ranks


def timed_backends(group: Any) -> list[Any]:
    """Those of a process group that have a timeout and a flight recorder."""
    timed = tuple(getattr(dist, name, ()) for name in ("ProcessGroupGloo", "ProcessGroupNCCL"))
    backends = map(group._get_backend, group._device_types)
    return list({type(each): each for each in backends if isinstance(each, timed)}.values())


def timeout_of(backend: Any) -> float:
    return float(backend.options._timeout.total_seconds())


def collectives_begun(backend: Any) -> int:
    """Gloo also counts sends and receives."""
    return int(backend._get_sequence_number_for_group())


def is_in_collective(backend: Any, group_name: str) -> bool:
    """Whether one is unfinished. Always false if the flight recorder is off."""
    c10d = _C._distributed_c10d
    if backend.name() == "nccl":
        # Listing NCCL's collectives would query CUDA events, which can spoil a capture.
        statuses = json.loads(c10d._dump_nccl_trace_json(False, False)).get("pg_status", {})
        if (status := statuses.get(str(backend.uid))) is None:
            return False
        return int(status["last_enqueued_collective"]) > int(status["last_completed_collective"])
    # Gloo's threads finish in any order, so its counts can only rule one out.
    statuses = json.loads(c10d._dump_fr_trace_json(False, False)).get("pg_status", {}).values()
    if all(s["last_enqueued_collective"] == s["last_completed_collective"] for s in statuses):
        return False
    entries = json.loads(c10d._dump_fr_trace_json(True, True)).get("entries", ())
    return any(e["process_group"][0] == group_name and not e["retired"] for e in entries)

"""Which functions written in C a replayed region may call. Any other is a refusal."""

import enum
import functools
import types
from typing import Any, NamedTuple

import torch

from paceline.replay import compat, kinds


class Native(NamedTuple):
    owner: str  # a module, or the class of a method
    name: str

    def __str__(self) -> str:
        owner = self.owner.removeprefix("builtins").strip(".")
        return f"{owner}.{self.name}" if owner and self.name else owner or self.name


class Effect(enum.Enum):
    NONE = enum.auto()  # looks at nothing that can change, or at modes in the signature
    ITERATES = enum.auto()  # looks at its arguments' items
    MOVES = enum.auto()  # looks all through its arguments, but not at numbers' values
    PURE = enum.auto()  # its result depends on its arguments alone
    LOOKS_UP = enum.auto()  # reads a setting, and is called again as a guard
    TORCH = enum.auto()  # does all its work through ATen operations


def _table(effect: Effect, names: dict[str, str]) -> dict[tuple[str, str], Effect]:
    return {
        (owner, "" if name == "()" else name): effect
        for owner, listed in names.items()
        for name in listed.split()
    }


# "()" is a class's constructor, and "*" anything of that owner that is not named elsewhere.
_EFFECTS = {
    **_table(
        Effect.NONE,
        {
            "builtins": "issubclass callable",
            "builtins.object": "() __new__ __init__ __eq__ __ne__ __hash__ __repr__ __format__",
            "builtins.super": "()",
            "builtins.property": "() __init__",
            "builtins.function": "__get__",
            "builtins.method": "()",
            "builtins.type": "__instancecheck__ __subclasscheck__ mro",
            "sys": "exc_info exception",
            "_thread": "get_ident",
            "_thread.lock": "__enter__ __exit__",
            "_thread.RLock": "__enter__ __exit__",
            "_typing": "_idfunc",
            "weakref.ReferenceType": "()",
            "builtins.weakref": "()",
            "functools.partial": "()",
            "types.SimpleNamespace": "()",
            "torch": """is_grad_enabled is_inference_mode_enabled is_autocast_enabled
                set_autocast_enabled get_autocast_dtype set_autocast_dtype clear_autocast_cache
                is_autocast_cache_enabled set_autocast_cache_enabled autocast_increment_nesting
                autocast_decrement_nesting is_autocast_cpu_enabled get_autocast_gpu_dtype
                get_autocast_cpu_dtype""",
            "torch._C": """_set_grad_enabled _has_torch_function _has_torch_function_unary
                _has_torch_function_variadic _len_torch_function_stack _get_function_stack_at
                _pop_torch_function_stack _is_torch_function_enabled
                _is_torch_function_mode_enabled _len_torch_dispatch_stack _get_dispatch_stack_at
                _is_any_autocast_enabled _log_api_usage_once _stash_obj_in_tls
                _remove_obj_from_tls _set_sdp_use_flash _set_sdp_use_math _set_sdp_use_cudnn
                _set_sdp_use_mem_efficient _set_sdp_use_overrideable _set_sdp_priority_order
                _get_flash_sdp_enabled _get_math_sdp_enabled _get_cudnn_sdp_enabled
                _get_mem_efficient_sdp_enabled _get_overrideable_sdp_enabled
                _get_sdp_priority_order _get_cudnn_batch_norm_reserve_space_size
                _current_graph_task_id _cuda_exchangeDevice _cuda_maybeExchangeDevice""",
            "torch._C._functorch": """unwrap_if_dead is_functorch_wrapped_tensor
                unwrap_dead_wrappers get_dynamic_layer_stack_depth peek_interpreter_stack""",
            "torch._C._dynamo.eval_frame": "get_eval_frame_callback set_skip_guard_eval_unsafe",
            "torch._C._profiler._RecordFunctionFast": "*",
            "torch._C.DisableTorchFunction": "*",
            "torch._C.DisableTorchFunctionSubclass": "*",
            "torch._C._InferenceMode": "*",
            "torch._C._FunctionBase": "*",
            "torch._ops.profiler": "*",
            "_contextvars": "copy_context",
        },
    ),
    **_table(
        Effect.ITERATES,
        {
            "builtins": "next",
            "builtins.generator": "*",
            "builtins.list": "()",
            "builtins.tuple": "() __new__ __iter__ __len__",
            "builtins.zip": "()",
            "builtins.enumerate": "()",
            "builtins.reversed": "()",
            "collections.deque": "()",
        },
    ),
    **_table(
        Effect.MOVES,
        {
            "builtins.dict": "() __new__ fromkeys",
            "collections.OrderedDict": "() __new__ fromkeys",
            "collections.defaultdict": "()",
            "itertools.chain": "*",
            "itertools.repeat": "()",
            "itertools.zip_longest": "()",
            "optree._C": "*",
            "optree.PyTreeSpec": "*",
            "torch._C": "_group_tensors_by_device_and_dtype",
        },
    ),
    **_table(
        Effect.PURE,
        {
            "builtins": """abs all any ascii bin chr divmod format hash hex iter max min oct ord pow
                repr round sorted sum""",
            **dict.fromkeys(
                """builtins.str builtins.bytes builtins.int builtins.bool builtins.float
                builtins.complex builtins.range builtins.slice builtins.tuple builtins.frozenset
                builtins.map builtins.filter builtins.dict_keys builtins.dict_items
                builtins.mappingproxy math cmath re.Pattern re.Match _string posixpath
                operator.itemgetter itertools.product itertools.islice itertools.accumulate
                itertools.combinations itertools.permutations itertools.count itertools.cycle
                itertools.pairwise itertools.groupby itertools.compress torch.Size torch.device
                torch.dtype torch.finfo torch.iinfo numpy.dtype numpy.generic""".split(),
                "*",
            ),
            "builtins.set": "()",
            "_functools": "reduce",
            "_operator": """add sub mul truediv floordiv mod pow neg pos abs matmul and_ or_ xor
                not_ invert lt le eq ne ge gt index truth is_ is_not getitem contains concat""",
            "_bisect": "bisect_left bisect_right",
            "numpy": """array asarray arange linspace zeros ones prod sum cumsum cumprod max min all
                any argsort ndim shape size isscalar issubdtype result_type concatenate round""",
            "numpy.ufunc": "__call__ reduce accumulate",
            "numpy.ndarray": "tolist item astype reshape sum prod max min all any copy cumsum",
            "torch._C": "_infer_size _can_use_flash_attention _can_use_mem_efficient_attention",
            "torch.backends.cuda.SDPAParams": "()",
            "torch._C._nn": "_parse_to",
            "torch.cuda": "_get_device_properties",
        },
    ),
    **_table(
        Effect.LOOKS_UP,
        {
            "sys": "getrecursionlimit",
            "torch.distributed.distributed_c10d.ProcessGroup": "size rank",
            "torch._C": """_storage_Use_Count _accelerator_getAccelerator
                _accelerator_getDeviceIndex _jit_is_tracing""",
        },
    ),
    **_table(
        Effect.TORCH,
        {
            "torch._C.TensorBase": """() float double half bfloat16 long int short char byte bool
                cpu cuda cfloat cdouble type new new_tensor ndimension nelement element_size""",
            "torch._C._LegacyVariableBase": "()",
            "torch.tensortype": "__call__",
            "torch": "from_numpy asarray",
            "torch._ops.aten": "*",
        },
    ),
}

_TORCH_FUNCTIONS = {
    "torch",
    "torch._C.TensorBase",
    "torch._C._nn",
    "torch._C._fft",
    "torch._C._linalg",
    "torch._C._special",
}
_SETTING_PREFIXES = ("get_", "is_", "_get_", "_is_", "_has_", "_are_", "_cuda_get", "_cuda_is")

_RANDOM = "draws random numbers outside torch; use torch.rand"
COMMUNICATES = "communicates with other ranks"
_CLOCK = "reads the clock"
_PRINTS = "prints or writes to a file"
_STREAMS = "uses streams or events; do that outside the call"
_TO_PYTHON = "copies a tensor's contents to Python (.{}())"
_HOST_LENGTHS = "uses {}, which reads a tensor of lengths on the host"
_REASONS = {
    "_random": _RANDOM,
    "numpy.random": _RANDOM,
    "time": _CLOCK,
    "datetime": _CLOCK,
    "_io": _PRINTS,
    "io": _PRINTS,
    "print": _PRINTS,
    "torch._C._from_dlpack": "makes a tensor through DLPack; for a NumPy number, pass float(x)",
    "torch._C.Generator": "seeds or saves a random generator",
    "torch._C._dynamo": "runs code under torch.compile, which Paceline leaves alone",
    "torch._C._CUDAGraph": "uses the script's own CUDA graph, which Paceline leaves alone",
    **dict.fromkeys(
        """torch._C._CudaStreamBase torch._C._CudaEventBase torch._C._cuda_setStream torch.Stream
        torch.Event torch._C._accelerator_getStream torch._C._accelerator_setStream""".split(),
        _STREAMS,
    ),
    "torch._C._distributed": COMMUNICATES,
    "torch.distributed": COMMUNICATES,
    "torch._C._autograd": "uses saved-tensor hooks (activation checkpointing or offloading)",
}
# These have the name of an ATen operation, but do something that no tape shows.
_TORCH_REASONS = {
    **{name: _TO_PYTHON.format(name) for name in ("numpy", "tolist")},
    **{name: _HOST_LENGTHS.format(name) for name in ("_pad_packed_sequence", "ctc_loss")},
    **dict.fromkeys(
        ("data_ptr", "untyped_storage", "storage_offset", "_is_view", "set_", "from_file"),
        "looks at a tensor's storage",
    ),
    "retain_grad": "calls retain_grad",
}


def identify(function: Any, args: list[Any]) -> tuple[Native, list[Any]]:
    """Name a native callable. A bound method's `self` joins the arguments."""
    if isinstance(function, type):
        return Native(_class_name(kinds.native_base(function)), ""), args
    if isinstance(function, types.MethodWrapperType):
        args = [function.__self__, *args]
    if hasattr(function, "__objclass__"):
        return Native(_class_name(function.__objclass__), function.__name__), args
    if type(function).__name__ == "_ArrayFunctionDispatcher":
        return Native(function.__module__, function.__name__), args
    if type(function).__name__ == "instancemethod":
        function = function.__func__
    if not isinstance(function, types.BuiltinFunctionType):
        return Native(_class_name(type(function)), "__call__"), [function, *args]
    bound, name = function.__self__, function.__name__
    if isinstance(bound, type) and not _defines_natively(type, name):
        return Native(_class_name(kinds.native_base(bound)), name), args
    if (
        function.__module__ is None
        and bound is not None
        and not isinstance(bound, types.ModuleType)
    ):
        owner = next(cls for cls in type(bound).__mro__ if _defines_natively(cls, name))
        return Native(_class_name(owner), name), [bound, *args]
    if args and kinds.is_from_pybind(type(args[0])) and hasattr(type(args[0]), name):
        return Native(_class_name(type(args[0])), name), args
    return Native(function.__module__ or "", name), args


def _defines_natively(cls: type, name: str) -> bool:
    return isinstance(vars(cls).get(name), types.MethodDescriptorType)


@kinds.by_class
def _class_name(cls: type) -> str:
    for parent in cls.__mro__:  # NumPy has a class for each type of number
        if parent.__module__ == "numpy" and parent.__name__ in ("generic", "dtype"):
            return f"numpy.{parent.__name__}"
    if issubclass(cls, torch.Size):
        return "torch.Size"
    if issubclass(cls, BaseException):
        return "builtins.str"  # an exception only holds and formats its arguments
    if issubclass(cls, tuple):
        return "builtins.tuple"
    if cls is compat.TensorBase:
        return "torch._C.TensorBase"
    return f"{cls.__module__}.{cls.__name__}"


@functools.cache
def effect(native: Native) -> Effect | None:
    owner, name = native
    if owner in _TORCH_FUNCTIONS and name in _TORCH_REASONS:
        return None
    listed = _EFFECTS.get((owner, name)) or _EFFECTS.get((owner, "*"))
    if listed is not None:
        return listed
    is_operator = owner == "torch._C.TensorBase" and name.startswith("__")
    if owner in _TORCH_FUNCTIONS and (is_operator or hasattr(torch.ops.aten, name)):
        return Effect.TORCH
    if owner in ("torch", "torch._C") and name.startswith(_SETTING_PREFIXES):
        return Effect.LOOKS_UP
    return None


def reason(native: Native) -> str:
    if native.owner in _TORCH_FUNCTIONS and native.name in _TORCH_REASONS:
        return _TORCH_REASONS[native.name]
    for prefix, text in _REASONS.items():
        if f"{native}.".startswith(prefix if prefix.startswith("torch") else f"{prefix}."):
            return text
    return f"calls {native}, native code whose effects Paceline cannot see"

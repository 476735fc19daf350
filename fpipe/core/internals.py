"""The private names of torch that fpipe uses. Tests check that each means what is assumed here."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial, reduce
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules import module as _modules
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.hooks import RemovableHandle

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels that change a whole list of tensors in place.
fused_sgd, fused_adam, fused_adamw = torch._fused_sgd_, torch._fused_adam_, torch._fused_adamw_
multiply_each, copy_each = torch._foreach_mul_, torch._foreach_copy_

# Kernels of attention. They give the logsumexp, which the public function drops.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def grad(roots: Sequence[Any], cotangents: Sequence[Tensor], targets: Sequence[Any], retain: bool) -> tuple[Any, ...]:
    """`torch.autograd.grad(..., allow_unused=True)` without its Python checks, which cost more than a small layer."""
    return torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(cotangents), retain, False, tuple(targets), True, accumulate_grad=False
    )


def backward(roots: Sequence[Any], cotangents: Sequence[Tensor], targets: Sequence[Any], retain: bool) -> None:
    """`torch.autograd.backward` likewise. With no targets, it runs the whole graph."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(cotangents), retain, False, tuple(targets), True, accumulate_grad=True
    )


def assert_later(condition: Tensor, message: str) -> None:
    """Fail unless a scalar is true, when its device gets there. The host does not wait for that."""
    torch._assert_async(condition, message)


def node_class(name: str) -> Any:
    """The class of the nodes of one of torch's operators, such as "MmBackward0"."""
    return getattr(torch._C._functions, name)


def saved(node: Any, name: str, *default: Any) -> Any:
    """An argument that a node of torch's has saved for its backward."""
    return getattr(node, "_saved_" + name, *default)


def packed(node: Any, name: str) -> tuple[Callable[[Any], Tensor], Any] | None:
    """If saved-tensor hooks took a node's tensor: the hook that unpacks it, and that hook's argument."""
    raw = getattr(node, "_raw_saved_" + name)
    return None if raw.unpack_hook is None else (raw.unpack_hook, raw.data)


def drop_saved(node: Any, instead: Callable[[None], Any]) -> None:
    """Free the tensors that a node of torch's has saved. Its backward calls `instead` for each."""
    for name in dir(node):
        with suppress(RuntimeError, AttributeError):  # It is unset, freed or packed already, or it is a list.
            if name.startswith("_raw_saved_"):
                getattr(node, name).register_hooks(lambda _: None, instead)


def has_hooks(node: Any) -> bool:
    """Whether `register_hook` has put a hook on this node."""
    with node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def version(tensor: Tensor) -> int:
    """A number that every in-place change raises. Inference tensors have none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def base(tensor: Tensor) -> Tensor | None:
    """The tensor that a view keeps alive."""
    return tensor._base


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def hooks_registered() -> int:
    """A number that rises whenever a hook is put on a tensor, a node or a module."""
    return RemovableHandle.next_id


def saved_tensors_are_hooked() -> bool:
    """Whether this is within `saved_tensors_hooks`, as a checkpoint's region is."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def under_transform() -> bool:
    """Whether a `torch.func` transform, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def without_transforms() -> AbstractContextManager[Any]:
    """Within this, no `torch.func` transform is running."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def differentiated(tensor: Tensor) -> Tensor | None:
    """This tensor as autograd or a `torch.func` transform tracks it, if any does. vmap's wrapper hides that."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor if tensor.requires_grad else None


def is_batched_by_autograd(tensor: Tensor) -> bool:
    """Whether this stands for many cotangents under `is_grads_batched=True`, which is not `torch.func`'s vmap."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def graph_is_retained() -> bool:
    """Whether the backward that is running has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` runs more for this module than what torch's own layers do."""
    methods = module.load_state_dict, module._load_from_state_dict
    overridden = any(not (getattr(x, "__module__", None) or "").startswith("torch.nn.modules.") for x in methods)
    return overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a module keeps its own parameters and buffers."""
    return [module._parameters, module._buffers]


CALL = "_call_impl"  # the method of a module that runs its hooks and its forward


def forward_hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Those with the hooks that run before and after a module's forward: the global ones, and its own."""
    shared = _modules._global_forward_pre_hooks, _modules._global_forward_hooks
    return [*shared, module._forward_pre_hooks, module._forward_hooks]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module sets up a backward hook, global or its own."""
    shared = _modules._global_backward_pre_hooks or _modules._global_backward_hooks
    return bool(shared or module._backward_pre_hooks or module._backward_hooks)


def calls_forward_alone(module: torch.nn.Module) -> bool:
    """Whether to call the module is to call its forward."""
    shared = _modules._global_forward_pre_hooks or _modules._global_forward_hooks
    hooks = shared or module._forward_pre_hooks or module._forward_hooks or has_backward_hooks(module)
    return not hooks and type(module)._call_impl is torch.nn.Module._call_impl


def all_gather(group: Any, rows: Tensor, own: Tensor) -> Any:
    """Post an all-gather into one flat tensor. The public form takes a list, and copies through a second buffer."""
    return group._allgather_base(rows, own)


def reduce_scatter(group: Any, own: Tensor, rows: Tensor) -> Any:
    """Post a reduce-scatter from one flat tensor."""
    return group._reduce_scatter_base(own, rows)


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Set it in the options of an NCCL group."""
    options._timeout = timeout


def process_groups() -> list[Any]:
    """Every group of `torch.distributed` that this process is in."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def start_dtensor_generator(mesh: Any) -> None:
    """Otherwise DTensor's first random operation on a GPU broadcasts a seed to all processes. This reseeds torch."""
    from torch.distributed.tensor import _random

    _random.manual_seed(0, mesh)


@contextmanager
def saved_tensor_hooks_allowed() -> Iterator[None]:
    """Lifts the ban that `torch.func.grad` puts on these hooks, which checkpoints need."""
    ban = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if ban is not None:
            torch._C._autograd._saved_tensors_hooks_disable(ban)


def gradient_hooks(tensor: Tensor) -> tuple[Any, ...]:
    """Those from `register_hook`, in order."""
    return tuple((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> tuple[Any, ...]:
    """Those from `register_post_accumulate_grad_hook`, in order."""
    return tuple((tensor._post_accumulate_grad_hooks or {}).values())


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def add_each(totals: list[Tensor], terms: list[Tensor]) -> None:
    torch._foreach_add_(totals, terms)


def norm_each(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def is_version_getter(func: Any) -> bool:
    """Whether a function that `__torch_function__` was given is what `version` calls."""
    return bool(func == Tensor._version.__get__)  # type: ignore[attr-defined]


@contextmanager
def outside_transforms() -> Iterator[None]:
    """What is done within is seen by no `torch.func` transform, function mode or dispatch mode."""
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def outside_modes() -> Iterator[None]:
    """What is done within reaches none of the modes that are active now. It may enter its own."""
    with ExitStack() as stack:
        while _get_current_function_mode():
            stack.enter_context(_pop_mode_temporarily())
        with _disable_current_modes():
            yield


def sequence_number(node: Any) -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return int(node._sequence_nr())


def nodes_made() -> int:
    """A number that rises with each autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def graphs_compiled() -> int:
    """A number that rises whenever `torch.compile` compiles."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def in_backward() -> bool:
    """Whether autograd's engine is running a node on this thread."""
    return torch._C._current_graph_task_id() != -1


def is_the_engine(frame: FrameType) -> bool:
    """Whether this is the last Python frame on the way into autograd's engine."""
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made a node, or None for one of torch's own operators."""
    return getattr(type(node), "_forward_cls", None)


def is_torchs_linear(function: Any) -> bool:
    """Whether this is one of torch's own `autograd.Function`s that are linear and change nothing in place."""
    modules = "torch.distributed.tensor.", "torch.distributed._functional", "torch.nn.modules._functions"
    return str(function.__module__).startswith(modules)


def is_distributed(func: Any) -> bool:
    """Whether a function that `__torch_function__` was given may call a collective."""
    modules = "torch.distributed", "torch._ops._c10d", "torch._ops.c10d"
    return str(getattr(func, "__module__", None)).startswith(modules)


def without_function_modes() -> AbstractContextManager[Any]:
    """What is done within reaches no `__torch_function__`."""
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """What is done within is not seen by a counter of FLOPs or memory."""
    return _disable_current_modes()


def never_compiled(fn: _Function) -> _Function:
    """Keeps Dynamo from compiling a function that runs between two of its graphs, and does not import it."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return fn


set_grad_enabled = torch._C._set_grad_enabled  # what a function mode is given for `no_grad` and its kin
no_torch_function = torch._C._disabled_torch_function_impl  # as `__torch_function__`, it turns the protocol off
transform_level = torch._C._functorch.maybe_current_level  # how deep in `torch.func` transforms this is, or None
keeping_version = torch.autograd._unsafe_preserve_version_counter  # a block whose writes to a tensor go uncounted


def leave_function_mode(mode: TorchFunctionMode) -> bool:
    """Leave `mode` if it is the innermost one, and say whether it was."""
    if is_innermost := _get_current_function_mode() is mode:
        mode.__exit__(None, None, None)
    return is_innermost


def without_data(cls: type[_Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> _Tensor:
    """A tensor of a class that has its own `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[arg-type]


def fake_mode() -> Any:
    """A mode for tensors that have no data. It refuses to make up addresses, or to run a kernel on zeros."""
    from torch._functorch import config
    from torch._subclasses.fake_tensor import FakeTensorMode

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    mode.cache_enabled = False  # That cache is global, and grows with every new shape.
    return mode


def fake_of(mode: Any, meta: Tensor, device: torch.device) -> Tensor:
    return torch._subclasses.FakeTensor(mode, meta, device)


def fake_mode_of(tensor: Tensor) -> Any:
    """None for a real tensor."""
    return tensor.fake_mode if isinstance(tensor, torch._subclasses.FakeTensor) else None


def schema_arguments(operation: Any) -> Any:
    return operation._schema.arguments


def unwrapped(operation: Any) -> Any:
    """What a call of an ATen operation calls."""
    return operation._op


def compile_error() -> type[Exception]:
    """The base of `torch.compile`'s errors."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


BINDINGS = torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase  # the homes of torch's generated functions
_UPPER_KEYS = "AutogradFunctionality", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"
# Within `below_autograd()`, operations go round autograd and autocast.
below_autograd = partial(
    torch._C._ExcludeDispatchKeyGuard,
    reduce(
        torch._C.DispatchKeySet.add,
        [getattr(torch._C.DispatchKey, name) for name in _UPPER_KEYS],
        torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined),
    ),
)

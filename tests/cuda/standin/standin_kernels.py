"""Gives CUDA tensors the CPU's kernels. Device memory is host memory, so a CPU tensor can share it."""

import warnings

import standin
import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

# These run no kernel on a GPU either, so torch's own CUDA code does them.
HOST_ONLY = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "is_pinned", "record_stream"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor"),
}


def install():
    """Replace every CUDA kernel, for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Warning only once for all operators.*")
        for name, op in cuda_operators():
            has_cpu_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
            library.impl(op, cpu_kernel(op) if has_cpu_kernel else decomposition_table.get(op, missing(op)), "CUDA")
        library.impl("copy_", copy_kernel(torch.library.get_kernel("aten::copy_", "CUDA")), "CUDA", with_keyset=True)
        library.impl("histc", histc, "CUDA", allow_override=True)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    return library


def cuda_operators():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if namespace != "aten" or base in HOST_ONLY or not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            continue
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        if not op.is_view:
            yield name, op


def on_cpu(argument):
    """An argument as the CPU's kernel needs it. A tensor keeps its memory."""
    if isinstance(argument, list | tuple):
        return type(argument)(map(on_cpu, argument))
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    if not isinstance(argument, torch.Tensor) or not argument.is_cuda:
        return argument
    storage = argument.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    tensor = torch.empty(0, dtype=argument.dtype, device="cpu")
    tensor.set_(shared, argument.storage_offset(), argument.shape, argument.stride())
    tensor = torch._neg_view(tensor) if argument.is_neg() else tensor
    return tensor.conj() if argument.is_conj() else tensor


def on_device(result, device):
    """A copy of a kernel's result, in memory from the CUDA allocator."""
    if not isinstance(result, torch.Tensor):
        return result
    tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
    on_cpu(tensor).copy_(result)
    return tensor


def device_of(op, args, kwargs):
    """As on a GPU, only scalars and indices may be on the host."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim} or {kwargs["device"]}
    if len(devices) > 1 and "index" not in op.name():
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}.")
    return next(device for device in devices if device.type == "cuda")


def cpu_generator(device, generator):
    """A CPU generator for one kernel, which follows from the state of the CUDA generator, and moves that on."""
    generator = generator or torch.cuda.default_generators[device.index or 0]
    seed = hash((generator.initial_seed(), generator.get_offset()))
    generator.set_offset(generator.get_offset() + 4)
    return torch.Generator().manual_seed(seed)


def cpu_kernel(op):
    schema = op._schema
    out_names = [argument.name for argument in schema.arguments if argument.is_out]
    random = torch.Tag.nondeterministic_seeded in op.tags

    # A number that stood for a tensor comes here as a number again, and only arithmetic takes it so.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
    tensors = [] if takes_numbers else [at for at, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]

    def call(device, args, kwargs):
        args = [torch.as_tensor(value, device="cpu") if at in tensors else value for at, value in enumerate(args)]
        if not random:
            return op(*args, **kwargs)
        generator = cpu_generator(device, kwargs.pop("generator", None))
        if any(argument.name == "generator" and argument.kwarg_only for argument in schema.arguments):
            return op(*args, **kwargs, generator=generator)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            return op(*args, **kwargs)

    def kernel(*args, **kwargs):
        device = device_of(op, args, kwargs)
        standin.drain()
        # The kernel may resize an `out` tensor, so it gets one of its own.
        outs = {name: kwargs[name] for name in out_names if isinstance(kwargs[name], torch.Tensor)}
        cpu_kwargs = {name: on_cpu(value) for name, value in kwargs.items()}
        cpu_kwargs |= {name: torch.empty_like(tensor, device="cpu") for name, tensor in outs.items()}
        result = call(device, on_cpu(args), cpu_kwargs)
        for name, tensor in outs.items():
            on_cpu(tensor.resize_(cpu_kwargs[name].shape)).copy_(cpu_kwargs[name])
        if not schema.returns:
            return None
        if out_names:
            return kwargs[out_names[0]] if len(out_names) == 1 else tuple(kwargs[name] for name in out_names)
        in_place = schema.returns[0].alias_info is not None
        return args[0] if in_place else tree_map(lambda leaf: on_device(leaf, device), result)

    return kernel


def _flags(tensor):
    return tensor.is_conj(), tensor.is_neg()


def copy_kernel(real_copy):
    """torch's own `copy_` where that is a cudaMemcpyAsync, and the CPU's where it would launch a kernel."""

    def copy_(keys, target, source, non_blocking=False):
        blocks = target.is_cuda != source.is_cuda and not non_blocking
        alike = target.dtype == source.dtype and target.shape == source.shape and _flags(target) == _flags(source)
        if source.is_meta or source._is_zerotensor() or (alike and target.is_contiguous() and source.is_contiguous()):
            if blocks:
                standin.drain()  # Tensor.copy_ waits without the GIL, and call_boxed would keep it.
            return real_copy.call_boxed(keys, target, source, non_blocking)
        if blocks:
            torch.cuda.current_stream().synchronize()
        standin.drain()
        on_cpu(target).copy_(on_cpu(source))
        return target

    return copy_


def histc(values, bins=100, min=0, max=0):
    """Only CUDA's takes integers."""
    counts = cpu_kernel(torch.ops.aten.histc.default)(values.double(), bins, min, max)
    return counts.to(values.dtype)


def missing(op):
    def kernel(*args, **kwargs):
        raise NotImplementedError(f"The stand-in has no kernel for {op}, which exists only for CUDA.")

    return kernel

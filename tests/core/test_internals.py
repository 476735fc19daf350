"""Each private name of torch's means what fpipe assumes. Those of collectives and kernels are run by their users."""

import subprocess
import sys

import pytest
import torch
from models import close, randn
from torch.autograd.graph import GradientEdge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fpipe.core import internals


def leaf(*shape):
    return randn(*shape).requires_grad_()


def test_the_engine_computes_only_what_its_targets_need():
    x, w, unused, dy = leaf(2, 2), leaf(2, 2), leaf(2), randn(2, 2)
    y = x @ w
    with FlopCounterMode(display=False) as counter:
        grads = internals.grad([y * 3], [dy], [x, GradientEdge(y.grad_fn, 0), unused], True)
    close(grads, (3 * dy @ w.detach().T, 3 * dy, None))
    assert counter.get_total_flops() == 16 and x.grad is None
    x.grad = total = torch.ones_like(x)
    internals.backward([y], [dy], [x], True)
    assert x.grad is total and w.grad is None
    internals.backward([y], [dy], [], False)
    close((total, w.grad), (1 + 2 * dy @ w.detach().T, x.detach().T @ dy))


def test_saved_values():
    x, w = leaf(2, 2), leaf(2, 2)
    node = torch.addmm(x, x, w, alpha=2).grad_fn
    assert type(node) is internals.node_class("AddmmBackward0") and internals.packed(node, "mat1") is None
    assert internals.saved(node, "mat1") is x and internals.saved(node, "alpha", 1) == 2
    assert not internals.saved_tensors_are_hooked()
    with saved_tensors_hooks(lambda tensor: [tensor], list.pop):
        assert internals.saved_tensors_are_hooked()
        unpack, packed = internals.packed((x @ w).grad_fn, "self")
    assert unpack is list.pop and packed[0] is x


def test_hooks():
    x, before = leaf(2), internals.hooks_registered()
    assert internals.gradient_hooks(x) == internals.accumulation_hooks(x) == ()
    x.register_hook(print)
    x.register_post_accumulate_grad_hook(repr)
    assert internals.hooks_registered() > before
    assert (internals.gradient_hooks(x), internals.accumulation_hooks(x)) == ((print,), (repr,))
    node = x.sin().grad_fn
    assert not internals.has_hooks(node) and not internals.has_hooks(node)
    node.register_hook(print)
    assert internals.has_hooks(node)


def test_versions_and_views():
    x = randn(2)
    before = internals.version(x)
    x.detach().add_(1)
    assert internals.version(x) > before and internals.base(x[:1]) is x and internals.base(x) is None


def test_nodes_are_counted_and_numbered_in_order():
    before = internals.nodes_made()
    y = leaf(2).sin()
    z = y.cos()
    assert internals.nodes_made() == before + 2
    assert internals.sequence_number(y.grad_fn) < internals.sequence_number(z.grad_fn)


def test_a_backward_knows_where_it_is():
    seen = []

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())

        @staticmethod
        def backward(ctx, grad):
            seen.extend([internals.in_backward(), *(internals.is_the_engine(sys._getframe(n)) for n in range(4))])

    y = Looking.apply(leaf(2))
    y.backward()
    assert seen[0] and sum(seen[1:]) == 1 and not internals.in_backward()
    assert internals.function_of(y.grad_fn) is Looking and internals.function_of(y.sin().grad_fn) is None


def test_transforms():
    def fn(x):
        with internals.outside_transforms():
            assert not torch.ones(1).sin().requires_grad
        with internals.saved_tensor_hooks_allowed(), saved_tensors_hooks(print, print):
            assert internals.under_transform()
        with pytest.raises(RuntimeError, match="saved tensor hooks"), saved_tensors_hooks(print, print):
            pass
        return x.sum()

    torch.func.grad(fn)(randn(2))
    assert not internals.under_transform()


def test_modes_can_be_left():
    calls, x = [], randn(2, 2)

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args)

    with Noting():
        internals.version(x)
        with internals.without_function_modes():
            x.sin()
    assert list(map(internals.is_version_getter, calls)) == [True]
    with FlopCounterMode(display=False) as counter, internals.without_dispatch_modes():
        x @ x
    assert counter.get_total_flops() == 0


@pytest.mark.multiprocess
def test_a_dispatch_mode_does_not_import_dynamo():
    code = (
        "import sys, torch\nfrom fpipe.core.allocations import Allocations\n"
        "with Allocations() as seen: x = torch.ones(2)\n"
        "assert seen.bytes() == 8 and 'torch._dynamo' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_profiling():
    with torch.profiler.profile():
        assert internals.profiling()
    assert not internals.profiling()


def test_an_assertion_keeps_its_message():
    internals.assert_later(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="the reason"):
        internals.assert_later(torch.tensor(False), "the reason")


def test_operations_on_lists():
    totals = [torch.ones(4)]
    internals.add_each(totals, [torch.ones(4, dtype=torch.bfloat16)])
    internals.multiply_each(totals, 3)
    assert internals.norm_each(totals, torch.float64)[0] == 12


def test_what_the_tape_of_a_module_needs():
    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], randn(2)
    with Listing() as mode, torch.no_grad():
        assert not internals.leave_function_mode(Listing()) and internals.leave_function_mode(mode)
        x.sin()
        mode.__enter__()
    assert seen == [internals.set_grad_enabled] * len(seen) != []
    with internals.keeping_version(x):
        x.zero_()
    assert internals.version(x) == 0
    assert internals.transform_level() is None and torch.vmap(lambda x: x + internals.transform_level())(x)[0] == 1


def test_what_jit_and_the_audit_need():
    x, mode, sine = leaf(2), internals.fake_mode(), torch.ops.aten.sin.default
    fake = internals.fake_of(mode, torch.empty(2, device="meta"), x.device)
    assert internals.fake_mode_of(fake) is mode and internals.fake_mode_of(x) is None and fake.is_cpu
    assert [argument.name for argument in internals.schema_arguments(sine)] == ["self"]
    with torch.autocast("cpu"), internals.below_autograd():
        y = internals.unwrapped(sine)(x)[None] @ x[:, None]
    assert y.dtype is x.dtype and not y.requires_grad
    assert internals.is_distributed(torch.distributed.all_reduce) and not internals.is_distributed(torch.sin)


def test_what_a_backward_and_the_transforms_tell():
    seen, x = [], torch.ones(2, requires_grad=True)
    x.register_hook(lambda g: seen.append((internals.graph_is_retained(), internals.is_batched_by_autograd(g))))
    y = 2 * x
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    y.sum().backward()
    assert seen == [(True, True), (False, False)]
    mapped = torch.func.vmap(lambda x: x * (internals.differentiated(x) is not None))
    assert mapped(x).all() and not mapped(x.detach()).any()
    assert torch.func.grad(lambda x: mapped(x).sum())(x.detach()).all()


def test_a_module_runs_the_hooks_in_its_tables_from_one_method():
    module, hooks, calls = torch.nn.Identity(), torch.nn.modules.module, []
    assert internals.calls_forward_alone(module)
    forward = [hooks.register_module_forward_pre_hook, hooks.register_module_forward_hook]
    forward += [module.register_forward_pre_hook, module.register_forward_hook]
    for register, table in zip(forward, internals.forward_hook_tables(module), strict=True):
        with register(print) as handle:
            table[handle.id] = lambda *_: calls.append(0)
            getattr(type(module), internals.CALL)(module, 1)
            assert not internals.calls_forward_alone(module) and not internals.has_backward_hooks(module)
    assert len(calls) == 4
    for register in module.register_full_backward_hook, hooks.register_module_full_backward_pre_hook:
        with register(print):
            assert internals.has_backward_hooks(module) and not internals.calls_forward_alone(module)
    setattr(module, internals.CALL, abs)
    assert module(-1) == 1


def test_code_outside_the_modes_can_enter_its_own():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        with internals.outside_modes():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
            with torch.device("meta"):
                assert torch.ones(1).is_meta
        assert torch.ones(1).is_meta and not counter.get_total_flops()

"""A module's forward hooks run once for each microbatch, in the stage that computes the module."""

from collections import Counter, OrderedDict, defaultdict
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from launch import job
from module_checks import assert_same_grads, check, piped, plain
from test_modules import CUTS, Block, Net, batches, chain, loss_fn
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import fpipe as fp
from fpipe.core import internals


def nested():
    """The cuts lie within containers that end before the last stage."""
    torch.manual_seed(0)
    halves = (nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(2))
    module = nn.Sequential(*halves)
    for name, part in module.named_modules():
        part.name = name
    return module


class Log:
    def __init__(self):
        self.calls, self.latest, self.numbers, self.tensors = Counter(), {}, defaultdict(list), defaultdict(list)

    def before(self, part, args):
        self.after(part, None, args[0], "before ")

    def after(self, part, _, y, prefix=""):
        name = prefix + part.name
        self.calls[name] += 1
        self.latest[name] = y.std().item()
        self.numbers[name].append(y.mean().item())
        self.tensors[name].append(y.detach())

    def take(self):
        found = {key: dict(table) for key, table in vars(self).items()}
        for table in vars(self).values():
            table.clear()
        return found


def on_each(module, log):
    for part in module.modules():
        part.register_forward_pre_hook(log.before)
        part.register_forward_hook(log.after)


def same_as_plain(module, loss_fn, split, taken=lambda: None):
    """Compares the gradients and the logs. A deep copy of the module would fill copies of the logs."""
    losses = [loss_fn(module, batch) for batch in batches()]
    (sum(loss.total for loss in losses) / sum(loss.count for loss in losses)).backward()
    expected = taken()
    for schedule in ("1f1b", "zbv"):
        assert_same_grads(piped(split, batches(), schedule)[1], {name: x.grad for name, x in module.named_parameters()})
        torch.testing.assert_close(taken(), expected)


def test_the_hooks_of_layers_and_containers_log_what_they_log_in_the_plain_module():
    module, log = nested(), Log()
    on_each(module, log)
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[0], cuts="*.*"), log.take)


@pytest.mark.parametrize("late", [False, True])
def test_global_hooks_do_so_too_also_if_the_example_had_none(late):
    module, log = nested(), Log()
    cut = partial(fp.from_module, module, loss_fn, batches()[0], cuts="*.*")
    split = cut() if late else None
    with register_module_forward_pre_hook(log.before), register_module_forward_hook(log.after):
        same_as_plain(module, loss_fn, split or cut(), log.take)


def test_hooks_that_change_arguments_and_results_run_once():
    module, calls = nested(), Counter()

    def scale(part, args, kwargs):
        calls["before", part.name] += 1
        return (args[0] * 2,), kwargs

    def shift(part, args, y):
        calls["after", part.name] += 1
        return y + args[0] * next(part.parameters(), y).mean()

    for part in module.modules():
        part.register_forward_pre_hook(scale, with_kwargs=True)
        part.register_forward_hook(shift)
    split = fp.from_module(module, loss_fn, batches()[0], cuts="*.*")
    same_as_plain(module, loss_fn, split, lambda: (dict(calls), calls.clear()))


def test_only_the_hooks_whose_values_are_read_later_run_again():
    module, log, kept, stack = nested(), Log(), {}, []
    on_each(module, log)
    module[0][1][0].register_forward_hook(lambda _, args, y: kept.update(early=y))
    module[1][1].register_forward_hook(lambda _, args, y: y * kept["early"])
    module[1].register_forward_pre_hook(lambda _, args: stack.append(args[0]))
    module[1].register_forward_hook(lambda _, args, y: y + stack.pop())
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[0], cuts="*.*"), log.take)


@pytest.mark.parametrize("empty", [lambda notes: notes.scales.clear(), lambda notes: setattr(notes, "scales", [])])
@pytest.mark.parametrize("rows", [(5,), (2, 3, 4, 5)])
def test_hooks_can_fill_a_list_that_loss_fn_empties_whether_or_not_the_example_reads_it(empty, rows):
    module, notes = nested(), SimpleNamespace(scales=[])
    for layer in module[0][1][0], module[1][0]:
        layer.register_forward_hook(lambda _, args, y: notes.scales.append(y.std().item()))

    def scaled(module, batch):
        loss = loss_fn(module, batch)
        total = loss.total * sum(notes.scales) if len(batch["x"]) in rows else loss.total
        empty(notes)
        return fp.Mean(total, loss.count)

    same_as_plain(module, scaled, fp.from_module(module, scaled, batches()[0], cuts="*.*"))


def test_a_hook_or_a_layer_that_runs_again_for_its_value_logs_once():
    module, log, kept, long = nested(), Log(), {}, [0] * 5000

    def keeps(part, args, y):
        log.after(part, args, y)
        long.append(0)
        kept["early"] = y

    def notes(self, y):
        log.after(self, None, y)
        kept["rows"] = len(y)
        return y

    module[0][0] = Block(notes)
    module[0][0].name = "first"
    module[0][1].register_forward_hook(keeps)
    module[1][1].append(Block(lambda _, y: y * kept["early"] * kept["rows"]))
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[0], cuts="*.*"), log.take)
    assert len(long) == 5000 + 3 * len(batches())


def test_later_code_can_read_the_latest_entry_of_a_hooks_log():
    module, outputs = nested(), []
    module[0][0].register_forward_hook(lambda _, args, y: outputs.append(y))
    module[1].register_forward_hook(lambda _, args, y: y * outputs[-1])
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[0], cuts="*.*"))


def test_what_one_hook_leaves_for_another_only_in_other_batches_is_an_error():
    module, kept = nested(), {}
    module[0][0].register_forward_hook(lambda part, args, y: kept.update({part.name: y.std().item()}))
    module[1][1].register_forward_hook(lambda _, args, y: y * kept["0.0"] if len(y) == 5 else y)
    with pytest.raises(fp.Error, match=r"kept\['0\.0'\].* before this call has set it"):
        piped(fp.from_module(module, loss_fn, batches()[0], cuts="*.*"), batches())
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[1], cuts="*.*"))


@pytest.mark.parametrize("switch", [lambda _, on: torch.set_grad_enabled(on), nn.Module.requires_grad_])
def test_hooks_can_switch_off_the_gradients_of_a_container_that_spans_a_cut(switch):
    module = nested()
    module[0].register_forward_pre_hook(lambda part, _: switch(part, False) and None)
    module[0].register_forward_hook(lambda part, *_: torch.set_grad_enabled(True) and None)
    check(module, loss_fn, batches(), "*.*")


def offloading(world):
    module, context = nested(), torch.autograd.graph.save_on_cpu()
    module[0].register_forward_pre_hook(lambda *_: context.__enter__())
    module[0].register_forward_hook(lambda *_: context.__exit__())
    split = fp.from_module(module, loss_fn, batches()[0], cuts="0.1")
    pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(2, 4), world)
    loss, _ = pipe.value_and_grad(pipe.shard(split.params), fp.Microbatches(batches()))
    assert not internals.saved_tensors_are_hooked()
    torch.testing.assert_close(loss, plain(module, loss_fn, batches())[0])


@pytest.mark.multiprocess
def test_hooks_can_offload_the_activations_of_a_container_that_spans_a_cut():
    job(2).run(offloading)


def with_features(module, batch, features):
    """Only a batch of five rows uses them."""
    loss = loss_fn(module, batch)
    return fp.Mean(loss.total + sum(x.sum() for x in features if len(batch["x"]) == 5), loss.count)


def collected_locally(module):
    def loss(module, batch):
        features = []
        with module[0][1][0].register_forward_hook(lambda _, args, y: features.append(y)):
            return with_features(module, batch, features)

    return loss


def collected_in_a_list(module):
    features = []
    module[0][1][0].register_forward_hook(lambda _, args, y: features.append(y))
    return lambda module, batch: features.clear() or with_features(module, batch, features)


def collected_by_a_layer(module):
    features = []
    module[0][1].append(Block(lambda _, y: features.append(y) or y))
    return lambda module, batch: features.clear() or with_features(module, batch, features)


def collected_in_a_context(module):
    collector = ContextVar("collector", default=None)
    module[0][1][0].register_forward_hook(lambda _, args, y: collector.get().append(y))

    def loss(module, batch):
        token = collector.set([])
        try:
            return with_features(module, batch, collector.get())
        finally:
            collector.reset(token)

    return loss


@pytest.mark.parametrize("how", [collected_locally, collected_in_a_list, collected_by_a_layer, collected_in_a_context])
def test_features_that_only_other_batches_use_are_not_dropped(how):
    loss = how(module := nested())
    with pytest.raises(fp.Error, match="which the example did not need"):
        piped(fp.from_module(module, loss, batches()[0], cuts="*.*"), batches())
    same_as_plain(module, loss, fp.from_module(module, loss, batches()[1], cuts="*.*"))


def test_a_hook_that_only_other_batches_register_on_a_layer_is_an_error():
    def loss(module, batch):
        layer = module[0][0] if len(batch["x"]) == 5 else module[1][0]
        with layer.register_forward_hook(lambda _, args, y: None):
            return loss_fn(module, batch)

    with pytest.raises(fp.Error, match=r"registered a hook in '0\.0', and the example did not"):
        piped(fp.from_module(nested(), loss, batches()[0], cuts="*.*"), batches())


class Saver:
    def __init__(self):
        self.features = {}

    def __call__(self, layer, args, y):
        self.features[layer.name] = y

    def take(self):
        taken, self.features = self.features, OrderedDict()
        return taken


class Extractor(nn.Module):
    """The usual way to reach a backbone's features."""

    def __init__(self, hook):
        super().__init__()
        self.backbone, self.features, self.latest, self.saver = nested(), {}, 0, Saver()
        for half in self.backbone:
            half[0].register_forward_hook(hook(self))

    def keep(self, prefix, layer, args, y):
        self.features[prefix + layer.name] = y

    def forward(self, x):
        self.features = {}
        return self.backbone(x) + sum([*self.features.values(), *self.saver.take().values(), self.latest])


FILLERS = {
    "a closure": lambda self: lambda layer, args, y: self.features.update({layer.name: y}),
    "an attribute": lambda self: lambda layer, args, y: setattr(self, "latest", y),
    "a partial": lambda self: partial(self.keep, "backbone."),
    "a helper": lambda self: self.saver,
    "a helper's method": lambda self: self.saver.__call__,
}


@pytest.mark.parametrize("name", FILLERS)
def test_a_hook_can_fill_the_attributes_of_its_model(name):
    module = Extractor(FILLERS[name])
    same_as_plain(module, loss_fn, fp.from_module(module, loss_fn, batches()[0], cuts="backbone.*.*"))


def test_a_hook_can_keep_a_log_in_the_original_module():
    module = nested()
    module.square = []  # a name that loss_fn has too
    module[0][0].register_forward_hook(lambda _, args, y: module.square.append(len(y)))
    piped(fp.from_module(module, loss_fn, batches()[0], cuts="*.*"), batches())
    assert module.square == [3, 5, 2, 4]


@pytest.mark.parametrize("given", [False, True])
def test_loss_fn_can_find_the_features_in_either_module(given):
    module = nested()
    module.features, module.scale = {}, 2
    module[0][0].register_forward_hook(lambda _, args, y: module.features.update(y=y))

    def loss(own, batch):
        total = module.scale * own(batch["x"]).sum()
        return fp.Mean(total + sum(y.sum() for y in (own if given else module).features.values()), 1)

    same_as_plain(module, loss, fp.from_module(module, loss, batches()[0], cuts="*.*"))


def test_a_hook_that_fills_its_model_through_a_global_is_an_error():
    scope = {}
    scope["model"] = Extractor(lambda _: eval("lambda _, args, y: model.features.update(y=y)", scope))
    with pytest.raises(fp.Error, match=r"features.* is set in the original module.* a method of the module"):
        fp.from_module(scope["model"], loss_fn, batches()[0], cuts="backbone.*.*")


def test_a_hook_that_finds_its_model_within_another_object_is_an_error():
    trainer = SimpleNamespace()
    trainer.model = Extractor(lambda _: lambda layer, args, y: trainer.model.features.update(y=y))
    with pytest.raises(fp.Error, match=r"features.* is set in the original module"):
        fp.from_module(trainer.model, loss_fn, batches()[0], cuts="backbone.*.*")


def test_a_filled_attribute_that_only_other_batches_read_is_an_error():
    module = nested()
    module.features = {}
    module[0][0].register_forward_hook(lambda _, args, y: module.features.update(y=y))

    def loss(own, batch):
        total = own(batch["x"]).sum()
        return fp.Mean(total + sum(y.sum() for y in (own.features.values() if len(batch["x"]) > 3 else ())), 1)

    split = fp.from_module(module, loss, batches()[0], cuts="*.*")
    with pytest.raises(fp.Error, match=r"features.* is set in the original module"):
        piped(split, batches())


def test_a_hook_may_count_in_a_dict_whose_other_items_the_forward_uses():
    module = nested()
    module.info = {"scale": 2.0, "calls": 0}
    module[0][0].register_forward_hook(lambda *_: module.info.update(calls=module.info["calls"] + 1))

    def loss(own, batch):
        own.info["rows"] = len(batch["x"])
        return fp.Mean(own(batch["x"]).sum() * own.info["scale"], 1)

    check(module, loss, batches(), cuts="*.*")


def test_a_hook_that_makes_the_weight_runs_in_its_layers_stage():
    module = Net(chain, c=nn.utils.spectral_norm(nn.Linear(4, 4)))
    module.c.weight = module.c.weight.detach()
    split = check(module, loss_fn, batches(), CUTS)
    assert [list(stage.params) for stage in split.stages[1:3]] == [["b.weight", "b.bias"], ["c.bias", "c.weight_orig"]]


def logged_calls(world):
    module, log = nested(), Log()
    on_each(module, log)
    split = fp.from_module(module, loss_fn, batches()[0], cuts="1.0")
    pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(2, 4), world)
    pipe.value_and_grad(pipe.shard(split.params), fp.Microbatches(batches()))
    first = {name for name, _ in module.named_modules() if name.startswith("0")}
    first |= {f"before {name}" for name in [*first, "", "1"]}
    every = {prefix + name for name, _ in module.named_modules() for prefix in ("", "before ")}
    assert log.calls == dict.fromkeys(every - first if world.rank else first, 4)


@pytest.mark.multiprocess
def test_each_process_runs_the_hooks_of_its_own_layers():
    job(2).run(logged_calls)

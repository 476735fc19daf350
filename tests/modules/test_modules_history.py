"""A module's caches over batches of several sizes: the plain module's result, or a refusal."""

import copy

import pytest
import torch
from launch import job
from module_checks import check, piped, plain
from test_modules import CUTS, Block, Net, batches, chain, loss_fn
from test_modules_leftovers import block
from transformers import LlamaConfig, LlamaForCausalLM

import fpipe as fp

REFUSAL = "what a batch of another size left in"


def first_rows(table, rows):
    return table[:rows]


def growing(make, read=first_rows, rows=0):
    def body(self, y):
        if len(y) > self.rows:
            self.rows, self.table = len(y), make(len(y))
        return y * read(self.table, len(y))

    if not rows:
        return block(body, rows=0, table=None)
    layer = block(body, rows=rows)
    layer.register_buffer("table", make(rows), persistent=False)
    return layer


def positions(rows):
    return torch.arange(rows)[:, None] + 1.0


def scaled(rows):
    return positions(rows) / rows


def for_this_size(self, y):
    if len(y) != self.rows:
        self.rows, self.table = len(y), scaled(len(y))
    return y * self.table


def read_in_a_later_stage(make, read, room=1):
    def body(m, x):
        if len(x) > m.rows:
            m.rows, m.table = room * len(x), make(len(x))
        return m.d(m.c(m.b(m.a(x))) * read(m.table, len(x)))

    net = Net(body)
    net.rows, net.table = 0, None
    return net


def centred(rows):
    return torch.arange(-rows, rows)[:, None] + 0.5


def middle(table, rows):
    return table[len(table) // 2 :][:rows]


def by_the_first(self, y):
    if self.table is None:
        self.table = torch.full((4,), 1 / len(y))
    self.gain = self.bias.exp()
    return y * self.table * self.gain


DEPENDENT = {
    "scaled by the first": lambda layer: Net(chain, **{layer: block(by_the_first, table=None)}),
    "scaled to the longest": lambda layer: Net(chain, **{layer: growing(scaled)}),
    "read from its end": lambda layer: Net(chain, **{layer: growing(positions, lambda table, rows: table[-rows:])}),
    "made at first for two rows": lambda layer: Net(chain, **{layer: growing(scaled, rows=2)}),
    "read in a later stage": lambda _: read_in_a_later_stage(scaled, first_rows),
}
INDEPENDENT = {
    "grows": lambda layer: Net(chain, **{layer: growing(positions)}),
    "grows at both ends": lambda layer: Net(chain, **{layer: growing(centred, middle)}),
    "is made anew for each size": lambda layer: Net(chain, **{layer: block(for_this_size, rows=0, table=None)}),
    "read in a later stage": lambda _: read_in_a_later_stage(centred, middle),
    "has room to grow": lambda _: read_in_a_later_stage(lambda rows: positions(4 * rows), first_rows, room=4),
}


@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize(
    ("layer", "ranks", "rows"), [("a", 4, (5, 4)), ("c", 2, (3, 6, 2)), ("d", 4, (5, 4)), ("b", 1, (3, 6, 4))]
)
def test_a_cache_that_depends_on_earlier_sizes_is_refused(name, layer, ranks, rows):
    module, parts = DEPENDENT[name](layer), batches(rows)
    used = copy.deepcopy(module)
    after_others = [loss_fn(used, part).total for part in parts][-1]
    assert not torch.allclose(loss_fn(copy.deepcopy(module), parts[-1]).total, after_others)
    split = fp.from_module(module, loss_fn, parts[0], cuts=CUTS)
    for _ in range(2):
        with pytest.raises(fp.Error, match=f"{REFUSAL} .*table"):
            piped(split, parts, ranks=ranks)


@pytest.mark.parametrize("name", INDEPENDENT)
@pytest.mark.parametrize("layer", "bd")
def test_one_that_does_not_works(name, layer):
    check(INDEPENDENT[name](layer), loss_fn, batches((3, 6, 2, 7, 3)), CUTS)


def test_a_near_size_that_changes_too_little_does_not_clear_a_far_one():
    parts = batches((20_000, 19_999, 5000))
    split = fp.from_module(Net(chain, b=growing(scaled)), loss_fn, batches()[0], cuts=CUTS)
    piped(split, parts[:2])
    with pytest.raises(fp.Error, match=REFUSAL):
        piped(split, parts[2:])


@pytest.mark.parametrize("layer", "ac")
def test_under_jit_a_size_that_was_traced_earlier_is_tried_too(layer):
    short, long = ([part] * 3 for part in batches((3, 5)))
    modules = [Net(chain, **{layer: growing(make)}) for make in (positions, scaled)]
    splits = [fp.from_module(module, loss_fn, short[0], cuts=CUTS) for module in modules]
    with fp.local(2) as world:
        fine, stale = (fp.Pipeline(x.stages, fp.schedules.gpipe(2, 3), world, jit=True) for x in splits)
        for parts in short, short, long, short:
            found = fine.value_and_grad(splits[0].params, fp.Microbatches(parts))[0]
            torch.testing.assert_close(found, plain(modules[0], loss_fn, parts)[0])
        for parts in short, short, long:
            stale.value_and_grad(splits[1].params, fp.Microbatches(parts))
        with pytest.raises(fp.Error, match=REFUSAL):
            stale.value_and_grad(splits[1].params, fp.Microbatches(short))


def test_fp_sequential_gives_the_same_answers():
    fine, stale = (Net(chain, c=growing(make)) for make in (positions, scaled))
    parts = batches((5, 4))

    def sequential(module):
        split = fp.from_module(module, loss_fn, parts[0], cuts=CUTS)
        return fp.sequential(split.stages, split.params, fp.Microbatches(parts))[0]

    torch.testing.assert_close(sequential(fine), plain(fine, loss_fn, parts)[0])
    with pytest.raises(fp.Error, match=REFUSAL):
        sequential(stale)


def test_the_further_runs_are_few_and_leave_no_entry_in_a_log(capsys):
    log, rows = [], [16, 16, 15, 14, 15, 13, 16, 12]

    def logs(_, y):
        log.append(len(y))
        print("call")
        return y

    split = fp.from_module(Net(chain, c=growing(positions), d=Block(logs)), loss_fn, batches(rows)[0], cuts=["b", "c"])
    piped(split, batches([16]))
    capsys.readouterr()
    log.clear()
    piped(split, batches(rows))
    calls = capsys.readouterr().out.count("call")
    assert log == rows
    piped(split, batches(rows))
    assert calls - capsys.readouterr().out.count("call") == 2


def dynamic_rotary_positions(world):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    config = LlamaConfig(**sizes, num_hidden_layers=2, max_position_embeddings=8, use_cache=False, rope_parameters=rope)
    model, tokens = LlamaForCausalLM(config), torch.randint(50, (2, 32))

    def squares(model, tokens):
        return fp.Sum(model(input_ids=tokens).logits.square().sum())

    split = fp.from_module(model, squares, tokens[:, :16], cuts=["model.layers.*"])
    pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(world.size, 2), world)
    params = pipe.shard(split.params)
    for length in 16, 32:
        torch.testing.assert_close(pipe.apply(params, tokens[:, :length]), squares(model, tokens[:, :length]).total)
    with pytest.raises(fp.Error, match=rf"{REFUSAL} .*inv_freq"):
        pipe.apply(params, tokens[:, :12])


@pytest.mark.multiprocess
def test_dynamic_rotary_positions_are_refused_once_a_batch_is_shorter():
    with fp.local(1) as world:
        dynamic_rotary_positions(world)
    job(2).run(dynamic_rotary_positions)

"""Every function of `torch.nn.functional`, with its default arguments, traced against plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from test_jit import check, randn, trainable

from fpipe.errors import Error

pytestmark = pytest.mark.filterwarnings("error:jit runs stage")


def cube(dimensions, size=4):
    """Two examples of two channels."""
    return randn(2, 2, *[size] * dimensions)


def pooled(dimensions):
    return getattr(F, f"max_pool{dimensions}d")(cube(dimensions), 2, return_indices=True)


x, y, z = (randn(4, 6, seed=seed) for seed in range(3))
labels, signs, heads = torch.tensor([0, 5, 2, 2]), y.sign().long(), [randn(2, 2, 4, 8, seed=seed) for seed in range(3)]
weight, bias = randn(6, 6), randn(6)

# For the names of some functions, the arguments that they need. `{d}` stands for 1, 2 and 3.
ARGUMENTS = {
    "alpha_dropout celu celu_ dropout elu elu_ feature_alpha_dropout gelu glu gumbel_softmax hardshrink hardsigmoid "
    "hardswish hardtanh hardtanh_ leaky_relu leaky_relu_ log_softmax logsigmoid mish normalize pdist relu relu6 relu_ "
    "rrelu rrelu_ selu selu_ sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink": (x,),
    "binary_cross_entropy_with_logits cosine_similarity huber_loss l1_loss mse_loss multilabel_soft_margin_loss "
    "pairwise_distance poisson_nll_loss smooth_l1_loss soft_margin_loss linear": (x, y),
    "binary_cross_entropy kl_div": (x.sigmoid(), y.sigmoid()),
    "cross_entropy multi_margin_loss nll_loss": (x, labels),
    "triplet_margin_loss triplet_margin_with_distance_loss": (x, y, z),
    "adaptive_avg_pool{d}d adaptive_max_pool{d}d adaptive_max_pool{d}d_with_indices avg_pool{d}d max_pool{d}d "
    "max_pool{d}d_with_indices": lambda d: (cube(d), 2),
    "conv{d}d conv_transpose{d}d": lambda d: (cube(d), cube(d, 3)),
    "dropout{d}d": lambda d: (cube(d),),
    "lp_pool{d}d": lambda d: (cube(d), 2, 2),
    "max_unpool{d}d": lambda d: (*pooled(d), 2),
    "fractional_max_pool2d fractional_max_pool2d_with_indices": (cube(2), 2, 2),
    "fractional_max_pool3d fractional_max_pool3d_with_indices": (cube(3), 2, 2),
    "channel_shuffle native_channel_shuffle group_norm local_response_norm pixel_unshuffle unfold interpolate upsample "
    "upsample_bilinear upsample_nearest": (cube(2), 2),
    "layer_norm rms_norm": (x, (6,)),
    "threshold threshold_": (x, 0.1, 2.0),
    "affine_grid": (randn(2, 2, 3), (2, 2, 4, 4)),
    "batch_norm": (x, torch.zeros(6), torch.ones(6)),
    "bilinear": (x, y, randn(3, 6, 6)),
    "conv_tbc": (randn(5, 2, 3), randn(2, 3, 6), bias),
    "cosine_embedding_loss": (x, y, signs[:, 0]),
    "ctc_loss": (randn(5, 2, 6).log_softmax(2), torch.tensor([[1, 2], [3, 3]]), (5, 4), (2, 1)),
    "embedding": (labels, weight),
    "embedding_bag": (labels.view(2, 2), weight),
    "fold": (randn(2, 8, 9), 4, 2),
    "gaussian_nll_loss": (x, y, z.exp()),
    "grid_sample": (cube(2), randn(2, 3, 3, 2)),
    "hinge_embedding_loss": (x, signs),
    "instance_norm": (cube(2),),
    "linear_cross_entropy": (x, weight, labels),
    "margin_ranking_loss": (x, z, signs),
    "multi_head_attention_forward": (x, y, z, 6, 2, randn(18, 6), randn(18), None, None, False, 0.1, weight, bias),
    "multilabel_margin_loss": (x, torch.tensor([[3, 0, -1, 1, 1, 1]] * 4)),
    "one_hot": (labels,),
    "pad": (x, (1, 2)),
    "pixel_shuffle": (randn(2, 4, 3, 3), 2),
    "prelu": (x, bias),
    "scaled_dot_product_attention": tuple(heads),
}
CASES = {
    name.format(d=d): arguments(d) if callable(arguments) else arguments
    for names, arguments in ARGUMENTS.items()
    for name in names.split()
    for d in (1, 2, 3)
}
CONSTANT = {"batch_norm": (1, 2), "soft_margin_loss": (1,), "native_channel_shuffle": (0,)}  # have no derivative
# These may be refused, for this reason. Which of them are depends on the version of torch.
UNTRACEABLE = {
    **dict.fromkeys(["gaussian_nll_loss", "one_hot"], "reads a tensor's value"),
    **dict.fromkeys(["fractional_max_pool3d", "fractional_max_pool3d_with_indices"], "no fake implementation"),
    **dict.fromkeys(["multi_margin_loss", "multilabel_margin_loss"], "no fake implementation"),
    "ctc_loss": "a shape depends",
}
LEFT_OUT = {"grouped_mm", "scaled_mm", "scaled_grouped_mm", "assert_int_or_pair"}  # for GPUs, and not for tensors


def test_no_function_is_left_out():
    homes = ("torch.nn.functional", "torch._C._nn", "torch._C._linalg", "torch")
    functions = {name for name, value in vars(F).items() if getattr(value, "__module__", None) in homes}
    public = {name for name in functions if name.islower() and not name.startswith("_")}
    assert public - LEFT_OUT == CASES.keys() & vars(F).keys()


@pytest.mark.filterwarnings("ignore:(Implicit dimension|.*is deprecated|Default grid_sample|reduction. 'mean')")
@pytest.mark.parametrize("name", sorted(CASES.keys() & vars(F).keys()))
@pytest.mark.slow
def test_a_traced_function_gives_what_autograd_gives(name):
    def stage(p, arguments, _):
        return getattr(F, name)(*arguments)

    constant = CONSTANT.get(name, ())
    try:
        check(stage, {}, tuple(value if at in constant else trainable(value) for at, value in enumerate(CASES[name])))
    except Error as error:
        assert name in UNTRACEABLE and UNTRACEABLE[name] in str(error), error

"""Each layout's attention against transformers' own, and its memory and work as sequences grow."""

from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as masks
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from areal_bus.engines.kv_cache import Decode, KvCache
from areal_bus.engines.prefill import Part, Prefill, Row
from areal_bus.models import blockwise, flash, self_check
from areal_bus.models.attention import AttentionShape
from areal_bus.models.pack import Fork, Pack, Tree
from tests.support.bf16 import relative_error
from tests.support.families import kernels_in
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu

CPU = torch.device("cpu")
PLAIN = AttentionShape(4, 2, 16, 16, 0.3, None)
SHAPES = {
    "plain": PLAIN,
    "window": PLAIN._replace(window=9),
    "soft cap": PLAIN._replace(soft_cap=1.5),
    "soft cap in a window": PLAIN._replace(soft_cap=1.5, window=9),
    "sinks": PLAIN._replace(has_sinks=True),
    "sinks in a window": PLAIN._replace(has_sinks=True, window=9),
    "smaller values": PLAIN._replace(key_size=20, value_size=12, scale=None),
    "wide heads": PLAIN._replace(key_size=264, value_size=264, scale=None),
}
TREES = [
    Tree([0] * 40, [[0] * 3, [0] * 70, [0]]),
    [Fork(0, 0, [0] * 20), Fork(0, 1, [0] * 20), Fork(1, 15, [0] * 5)],
]
BLOCKS = [(5, 25), (25, 28), (50, 60), (136, 140)]  # one is longer than the window, and two touch
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_TILE", (16, 4 * 16 * 24))
    monkeypatch.setattr(blockwise, "_GPU_TILE", (16, 4 * 16 * 24))
    monkeypatch.setattr(blockwise, "is_sound", True)


def inputs_for(shape, tokens, dtype=torch.float32, device=CPU):
    heads, key_heads, key_size, value_size = shape[:4]
    sizes = [(tokens, heads, key_size), (tokens, key_heads, key_size), (tokens, key_heads, value_size)]
    return self_check.random_tensors(sizes + [(heads,)] * shape.has_sinks, device, dtype)


def attend(layout, shape, inputs):
    return layout.attend(*inputs[:3], shape.scale, shape.window, shape.soft_cap, *inputs[3:])


def by_transformers(shape, inputs, path, blocks=()):
    """One sequence, which lies at `path` in the row."""
    device = inputs[0].device
    block_ids = torch.full((1, len(inputs[0])), -1, device=device)
    for number, (start, end) in enumerate(blocks):
        block_ids[0, start:end] = number
    rule = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(block_ids[:, path]))
    if shape.window:
        rule = masks.and_masks(rule, masks.sliding_window_overlay(shape.window))
    places = torch.arange(len(path), device=device)
    mask = torch.where(rule(0, 0, places[:, None], places), 0.0, -torch.inf)
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=inputs[-1])
    eager = (modeling_gpt_oss if shape.has_sinks else modeling_gemma2).eager_attention_forward
    query, key, value = (tensor[path].transpose(0, 1)[None] for tensor in inputs[:3])
    scale = shape.scale or shape.key_size**-0.5
    return eager(module, query, key, value, mask, scaling=scale, softcap=shape.soft_cap)[0][0]


def assert_as_transformers(layout_of, shape, in_full_layers, dtype=torch.float32, device=CPU):
    pack = Pack(TREES, device)
    if in_full_layers is not None:
        pack.visibility.open_blocks(BLOCKS, in_full_layers)
    blocks = BLOCKS if in_full_layers or (in_full_layers is False and shape.window) else ()
    ours, theirs = (inputs_for(shape, len(pack.ids_T), kind, device) for kind in (dtype, torch.float32))
    output = attend(layout_of(pack), shape, ours)
    found = self_check.with_gradients(torch.cat([output[path] for path in pack.paths]), ours)
    plain = torch.cat([by_transformers(shape, theirs, path, blocks) for path in pack.paths])
    for result, expected in zip(found, self_check.with_gradients(plain, theirs), strict=True):
        assert relative_error(result.float(), expected) < (1e-5 if dtype == torch.float32 else 0.03)


@every_shape
@pytest.mark.parametrize("in_full_layers", [None, False, True], ids=["text", "Gemma 4", "Gemma 3"])
def test_a_pack_of_trees_has_transformers_outputs_and_gradients(shape, in_full_layers):
    assert_as_transformers(lambda pack: pack, shape, in_full_layers)
    with gpu_kernels_on_the_cpu() as stand_in:
        assert_as_transformers(flash.FlashLayout, shape, in_full_layers, torch.bfloat16)
    assert stand_in.calls["backward"] == (not shape.soft_cap and shape.key_size <= 256)


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("in_full_layers", [None, True])
def test_a_gpu_has_transformers_outputs_and_gradients(shape, in_full_layers):
    cuda = torch.device("cuda")
    assert_as_transformers(lambda pack: pack, shape, in_full_layers, device=cuda)
    assert_as_transformers(flash.FlashLayout, shape, in_full_layers, torch.bfloat16, cuda)


@every_shape
@pytest.mark.parametrize("longest", [20, 60], ids=["masked windows", "copied windows"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_prefilling_and_decoding_rows_together_equals_transformers(shape, longest, device):
    lengths, cache, device = [longest, 4, 11], KvCache(3), torch.device(device)
    cache.reserve(3, longest, longest)
    inputs = inputs_for(shape, sum(lengths), device=device)
    paths = torch.arange(sum(lengths), device=device).split(lengths)
    prompts, last = torch.cat([path[:-1] for path in paths]), torch.stack([path[-1] for path in paths])
    parts = [Part(Row([0] * (length - 1), row), 0, None) for row, length in enumerate(lengths)]
    prefill, blocks = Prefill(cache, parts, device, has_flash=False), [(2, 15)]
    prefill.visibility.open_blocks(blocks, in_full_layers=True)
    decode = Decode(cache, torch.tensor(lengths, device=device) - 1, longest)
    expected = torch.cat([by_transformers(shape, inputs, path, blocks) for path in paths])
    for layout, rows in ((prefill, prompts), (decode, last)):
        found = attend(layout, shape, [*(tensor[rows] for tensor in inputs[:3]), *inputs[3:]])
        torch.testing.assert_close(found, expected[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [SHAPES["soft cap"], SHAPES["sinks in a window"]], ids=["cap", "sinks"])
def test_short_answers_share_a_gpus_tiles(shape, monkeypatch):
    """A tile is dozens of launches, whatever its size. With a `tile` given, a CPU does as a GPU does."""
    pack, product, products = Pack([Tree([0] * 12, [[0] * 4] * 23)], CPU), blockwise.product, []
    monkeypatch.setattr(blockwise, "product", lambda *pair: products.append(1) or product(*pair))
    ours, theirs = (inputs_for(shape, len(pack.ids_T)) for _ in range(2))
    sinks_H, seen = ours[3] if shape.has_sinks else None, (pack.visible_S, pack.visibility.causal_T3)
    output = blockwise.attention(*ours[:3], *seen, shape.scale, shape.window, shape.soft_cap, sinks_H, 128)
    assert len(products) == 2 * 3  # 24 segments of up to 16 keys are 3 tiles
    found = self_check.with_gradients(torch.cat([output[path] for path in pack.paths]), ours)
    plain = torch.cat([by_transformers(shape, theirs, path) for path in pack.paths])
    assert max(map(relative_error, found, self_check.with_gradients(plain, theirs))) < 1e-5


def test_a_block_that_a_branch_would_split_is_refused():
    with pytest.raises(ValueError, match="one segment"):
        Pack(TREES, CPU).visibility.open_blocks([(38, 42)], in_full_layers=True)


def test_a_wrong_blockwise_kernel_is_named_and_not_used(monkeypatch):
    shape = SHAPES["sinks in a window"]
    monkeypatch.setattr(blockwise, "product", lambda left, right: torch.bmm(left, right) * 1.1)
    with capture_logs() as logs:
        flash.choose_flash_kernel([shape], CPU, torch.float32)
    assert kernels_in(logs, "warning") == ["blockwise attention"]
    assert_as_transformers(lambda pack: pack, shape, in_full_layers=True)


@pytest.mark.parametrize("fault", [None, "log base 2"])
def test_sinks_use_a_flash_kernel_only_if_its_denominators_are_right(fault):
    with gpu_kernels_on_the_cpu() as stand_in:
        stand_in.fault = fault
        kernel = flash.choose_flash_kernel([SHAPES["sinks"]], CPU, torch.bfloat16)
    assert kernel == (None if fault else "FlashAttention 2")


class Sizes(TorchDispatchMode):
    """The elements in each tensor that an operator makes, also inside the blockwise operators."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "areal_bus":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        result = operator(*arguments, **(options or {}))
        if not operator.is_view and not operator._schema.is_mutable:
            self.made += [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


def elements(shape, tokens, with_blocks=False):
    """In the largest tensor, in all that the backward pass keeps, and in all that are made."""
    pack = Pack([Tree([0] * (tokens // 4), [[0] * (tokens // 8), [0] * (tokens * 5 // 8)])], CPU)
    if with_blocks:
        pack.visibility.open_blocks([(0, tokens // 4)], in_full_layers=True)
    inputs, saved = inputs_for(shape, tokens), []

    def save(tensor):
        saved.append(tensor.untyped_storage().nbytes() // tensor.itemsize)
        return tensor

    with Sizes() as sizes, torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        attend(pack, shape, inputs).sum().backward()
    return max(sizes.made), sum(saved), sum(sizes.made)


@every_shape
@pytest.mark.parametrize("with_blocks", [False, True])
def test_memory_grows_in_line_with_tokens_and_so_does_the_work_in_a_window(shape, with_blocks, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_TILE", (128, 0))
    monkeypatch.setattr("areal_bus.models.attention._LARGEST_MASK", 0)  # so that both lengths go one way
    short, long = (elements(shape, tokens, with_blocks) for tokens in (256, 1024))
    largest, saved, made = (more / less for more, less in zip(long, short, strict=True))
    assert largest <= 4.1 and saved <= 4.1
    if shape.window and not with_blocks:
        assert made <= 6  # a square would give 16


@pytest.mark.families
def test_a_compiled_layout_takes_new_images_without_compiling_again():
    """With Inductor, which trusts the shapes and strides that the operators declare."""
    shape = SHAPES["sinks in a window"]
    with gpu_kernels_on_the_cpu("inductor"), torch.fx.experimental._config.patch(use_duck_shape=False):
        compiled = torch.compile(attend, dynamic=True, fullgraph=True)
        for stance, trees, blocks in (
            ("default", TREES, BLOCKS),
            ("fail_on_recompile", TREES * 2, BLOCKS[:2]),
        ):
            pack = Pack(trees, CPU)
            pack.visibility.open_blocks(blocks, in_full_layers=True)
            ours, plain = (
                inputs_for(shape, len(pack.ids_T), kind) for kind in (torch.bfloat16, torch.float32)
            )
            with torch.compiler.set_stance(stance), torch._dynamo.config.patch(specialize_float=True):
                found = self_check.with_gradients(compiled(flash.FlashLayout(pack), shape, ours), ours)
            expected = self_check.with_gradients(attend(pack, shape, plain), plain)
            assert max(map(relative_error, found, expected)) < 0.03

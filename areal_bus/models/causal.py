"""A causal transformers model, split into its body and its output head."""

from pathlib import Path
from typing import Any, Literal

import structlog
import torch
from torch import Tensor, nn

from areal_bus.errors import UserError
from areal_bus.models import flash, onednn
from areal_bus.models.attention import IMPLEMENTATION, AttentionLayout, AttentionShape
from areal_bus.models.experts import take_over_experts
from areal_bus.models.file_pages import copy_and_release
from areal_bus.models.linear_attention import LinearAttention
from areal_bus.models.loading import load_whole
from areal_bus.models.longrope import LongRope
from areal_bus.models.mapped import load_mapped
from areal_bus.models.optional_kernels import references_only
from areal_bus.models.pack import Pack, Tree
from areal_bus.models.packable import why_not_packed
from areal_bus.models.precision import cpu_precision
from areal_bus.models.source import weight_files
from areal_bus.models.vision import Vision
from areal_bus.records import Precision

log = structlog.get_logger()


def compute_dtype(precision: Precision, device: torch.device, model: Path) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    elif precision == "auto":
        precision = cpu_precision(model)
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def load_pretrained(
    folder: Path, dtype: torch.dtype | Literal["auto"], device: torch.device | str = "cpu"
) -> Any:
    """The model has its own copy of each tensor, so nothing that happens to the files later can change it.

    With `auto`, though, weights keep their saved precision and stay mapped from their files, to be sharded.
    """
    model = (load_mapped(folder) if dtype == "auto" else load_whole(folder, dtype=dtype)).to(device)
    may_share = any(path.suffix != ".safetensors" for path in weight_files(folder))
    for tensor in (*model.buffers(), *(() if dtype == "auto" else model.parameters())):
        if not tensor.untyped_storage().resizable():  # torch does not own its memory
            tensor.data = tensor.data.clone() if may_share else copy_and_release(tensor.data)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel leaves the cap out, and vLLM does not
    return model.eval()  # also for training: dropout would make the trainer disagree with the generator


class CausalModel(nn.Module):
    """`packs` says whether the model takes an `AttentionLayout`. If not, it runs one sequence at a time."""

    def __init__(self, pretrained: Any) -> None:
        super().__init__()
        self.pretrained = pretrained
        config = pretrained.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self.logit_scale: float = scale / (getattr(config, "logits_scaling", None) or 1.0)
        self.soft_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.packs = False
        self.longrope = LongRope(pretrained)
        self.linear_attention = LinearAttention(pretrained)
        self.routers = take_over_experts(pretrained)
        self.always_runs_long_pass = False  # for sharded ranks, which must all run as many passes
        self._own_attention: str = config._attn_implementation
        self._text_part = pretrained if config is pretrained.config else pretrained.get_decoder()
        self.vision = Vision(pretrained)
        self.flash_kernel: str | None = None
        self.attention_shapes: list[AttentionShape] = []  # one for each layer, if the model packs
        # cuDNN plans each new shape for tenths of a second, and nearly every call here has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        onednn.take_over_linear_layers(pretrained)
        with torch.no_grad(), references_only():
            self._probe(config)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.pretrained.device
        return device

    def try_flash_attention(self, device: torch.device, dtype: torch.dtype) -> None:
        """`device` is where the model will run. A sharded model is loaded somewhere else."""
        if self.packs:
            self.flash_kernel = flash.choose_flash_kernel(set(self.attention_shapes), device, dtype)
            self.linear_attention.try_fast_kernels(device, dtype)

    def fits_flash_attention(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether each layer's attention can be one call on this device, flash or else blockwise."""
        return self.packs and flash.has_flash_attention(device, dtype)

    def ordinary_ids(self, count: int) -> list[int]:
        """Ids for self-checks. They avoid the special tokens, on which bf16 can be wrong by a quarter."""
        size = len(self.pretrained.get_input_embeddings().weight)
        return [size // 8 + index * 7919 % max(size // 2, 1) for index in range(count)]

    def layout(self, pack: Pack) -> AttentionLayout:
        return flash.FlashLayout(pack) if self.flash_kernel else pack

    def stop_packing(self) -> None:
        self.packs, self.flash_kernel = False, None
        self._text_part.set_attn_implementation(self._own_attention)
        model_type = self.pretrained.config.get_text_config().model_type
        log.warning("this architecture runs one sequence at a time", model_type=model_type)

    def hidden(self, ids_T: Tensor, positions_T: Tensor, layout: AttentionLayout) -> Tensor:
        """What the output head would be given, for each token."""
        options = {"position_ids": positions_T[None], "areal_layout": layout} if self.packs else {}
        options |= self.linear_attention.options(layout) if self.packs else {}
        captured = []

        def capture(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0][0])
            return inputs[0][:, :0]  # so that the model makes no logits

        with self.pretrained.get_output_embeddings().register_forward_pre_hook(capture):
            self.pretrained(input_ids=ids_T[None], use_cache=False, **options)
        return captured[0]

    def hidden_as_sampled(self, pack: Pack, layout: AttentionLayout | None = None) -> Tensor:
        """As `hidden`, for whole sequences. With longrope that may take a second pass: see longrope.py."""
        inputs, longrope = (pack.ids_T, pack.positions_T, layout or self.layout(pack)), self.longrope
        hidden_TE = self.hidden(*inputs)
        if longrope.all_long or not (self.always_runs_long_pass or longrope.is_long(max(pack.key_lengths))):
            return hidden_TE
        assert longrope.switch is not None
        with longrope.reading_as_long():
            return torch.where(pack.positions_T[:, None] < longrope.switch, hidden_TE, self.hidden(*inputs))

    def logits(self, hidden_TE: Tensor) -> Tensor:
        head = self.pretrained.get_output_embeddings()
        logits_TV = onednn.linear(head, hidden_TE).float()
        if self.logit_scale != 1:
            logits_TV = logits_TV * self.logit_scale
        return torch.tanh(logits_TV / self.soft_cap) * self.soft_cap if self.soft_cap else logits_TV

    def _probe(self, config: Any) -> None:
        """Check the separate head, causality and then packing, against the model's own forward pass."""
        ids = self.ordinary_ids(15)
        trunk, branches = ids[:3], [ids[3:6], ids[6:]]
        alone = Pack([Tree(trunk, branches[1:])], self.device)
        expected_TV = self.pretrained(input_ids=alone.ids_T[None], use_cache=False).logits[0].float()

        def agrees(pack: Pack, tokens: int | None = None) -> bool:
            layout = _ShapeRecorder(pack, self.attention_shapes)
            logits_TV = self.logits(self.hidden(pack.ids_T, pack.positions_T, layout))[pack.paths[-1]]
            errors_T = ((logits_TV - expected_TV).norm(dim=1) / expected_TV.norm(dim=1))[:tokens]
            if self.pretrained.dtype == torch.float32:
                return bool(errors_T.max() <= 1e-3)
            return bool(errors_T.median() <= 0.1)  # a trained model magnifies rounding at a few tokens

        if not expected_TV.isfinite().all():
            raise UserError("the model's logits are not finite. Its weights are damaged: use another copy.")
        if not agrees(alone):
            raise UserError(f"{config.model_type} models change their logits in a way that is not supported.")
        if not agrees(Pack([Tree(trunk, [branches[0] * 3])], self.device), tokens=len(trunk)):
            raise UserError(
                f"this {config.model_type} model's tokens see the ones after them, which they must predict. "
                "Use a causal, decoder-only language model."
            )
        pretrained, linear = self.pretrained, self.linear_attention
        if not why_not_packed(pretrained, linear):
            self._text_part.set_attn_implementation(IMPLEMENTATION)  # a tower keeps its own
            self.packs = True
            try:
                self.packs = agrees(Pack([Tree(trunk, branches)], self.device)) and linear.is_laid_out
            except (NotImplementedError, KeyError):
                self.packs = False
        if not self.packs:
            self.stop_packing()


class _ShapeRecorder:
    def __init__(self, pack: Pack, shapes: list[AttentionShape]) -> None:
        self._pack, self._shapes, self.recurrence = pack, shapes, pack.recurrence

    def attend(
        self,
        query_THD: Tensor,
        key_TKD: Tensor,
        value_TKD: Tensor,
        scale: float | None,
        window: int | None,
        soft_cap: float | None = None,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        _, key_heads, key_size = key_TKD.shape
        heads, value_size = query_THD.shape[1], value_TKD.shape[2]
        options = scale, window, soft_cap, sinks_H is not None
        self._shapes.append(AttentionShape(heads, key_heads, key_size, value_size, *options))
        return self._pack.attend(query_THD, key_TKD, value_TKD, scale, window, soft_cap, sinks_H)

"""The faults. Each function plants one, and returns what the first finding should say.

It returns None if the job has no place for that fault.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from loop import Loop
from scratch_jobs import Batch
from torch import Tensor, nn

import tensortap as tt

FAULTY_STEP = 45
_QUERIES_AND_KEYS = re.compile(r"\b(qkv|q_proj|k_proj|query|key)\.weight|in_proj_weight")


@dataclass(frozen=True)
class Cause:
    rule: str
    layer: str | None = None
    phase: str | None = None
    step: int | None = None

    def is_named_by(self, finding: tt.Finding) -> bool:
        return all(wanted in (None, getattr(finding, key)) for key, wanted in vars(self).items())


def _middle_layer(loop: Loop) -> tuple[str, nn.Module]:
    layers = loop.job.model.named_modules()
    dense = [(path, one) for path, one in layers if type(one) in (nn.Linear, nn.Conv2d)]
    return dense[len(dense) // 2]


def _change_output(loop: Loop, change: Callable[[Tensor], Tensor]) -> str:
    path, layer = _middle_layer(loop)
    layer.register_forward_hook(
        lambda _layer, _inputs, y: change(y) if loop.step >= FAULTY_STEP else y
    )
    return path


def _has_features(loop: Loop) -> bool:
    return loop.job.batch()[0].is_floating_point()


def _has_classes(loop: Loop) -> bool:
    return loop.job.batch()[1].dim() == 1


def no_zero_grad(loop: Loop) -> Cause:
    loop.clears_gradients = False
    return Cause("gradients_not_cleared")


def no_optimizer_step(loop: Loop) -> Cause:
    loop.steps_optimizer = False
    return Cause("optimizer_never_stepped")


def left_in_eval_mode(loop: Loop) -> Cause:
    loop.returns_to_training = False
    return Cause("training_in_eval_mode")


def detached_layer(loop: Loop) -> Cause:
    _middle_layer(loop)[1].register_forward_hook(
        lambda _layer, _inputs, y: y.detach().requires_grad_()
    )
    return Cause("no_gradient")


def layer_in_no_optimizer(loop: Loop) -> Cause:
    path, layer = _middle_layer(loop)
    loop.left_out = set(layer.parameters())
    return Cause("no_gradient", path)


def small_updates_in_bfloat16(loop: Loop) -> Cause:
    batch = loop.job.batch

    def in_bfloat16() -> Batch:
        x, y = batch()
        return x.bfloat16() if x.is_floating_point() else x, y

    loop.job.model.bfloat16()
    loop.job.batch, loop.job.rate = in_bfloat16, 1e-3 if loop.job.uses_sgd else 1e-5
    return Cause("updates_round_away")


def inputs_up_to_255(loop: Loop) -> Cause | None:
    loop.change_batch = lambda _, x, y: (255 * (x - x.min()) / (x.max() - x.min()), y)
    return Cause("unnormalized_input") if _has_features(loop) else None


def ranks_never_synchronize(loop: Loop) -> Cause:
    loop.synchronizes = False
    return Cause("replicas_diverged")


def growing_attention_logits(loop: Loop) -> Cause | None:
    named = loop.job.model.named_parameters()
    weights = [one for name, one in named if _QUERIES_AND_KEYS.search(name)]
    # A projection that also makes the values has those in its last third.
    parts = [
        one.data[: 2 * len(one) // 3] if len(one) == 3 * one.size(1) else one.data
        for one in weights[-2:]
    ]
    loop.before_step = lambda _: [part.mul_(1.05) for part in parts]
    return Cause("attention_logits") if parts else None


def dead_units(loop: Loop) -> Cause | None:
    if loop.job.before_relu is None:
        return None
    bias = loop.job.model.get_parameter(f"{loop.job.before_relu}.bias")
    bias.data[: len(bias) * 9 // 10] = -10
    return Cause("dead_relu")


def one_class_is_rare(loop: Loop) -> Cause | None:
    batch = loop.job.batch

    def mostly_class_0() -> Batch:
        size = len(batch()[1])
        x, y = (torch.cat(parts) for parts in zip(*(batch() for _ in range(20)), strict=True))
        rows = torch.multinomial(torch.where(y == 0, 50.0, 1.0), size)
        return x[rows], y[rows]

    loop.job.batch = mostly_class_0
    return Cause("class_imbalance") if _has_classes(loop) else None


def one_class_is_trained_as_another(loop: Loop) -> Cause | None:
    loop.change_targets = lambda y: y.masked_fill(y == 1, 0)
    return Cause("confusion") if _has_classes(loop) else None


def mostly_padding(loop: Loop) -> Cause | None:
    def pad(_step: int, x: Tensor, y: Tensor) -> Batch:
        is_padding = torch.arange(x.size(1)) > torch.randint(x.size(1) // 2, (len(x), 1))
        return x.masked_fill(is_padding, 0), y.masked_fill(is_padding, -100) if y.dim() > 1 else y

    loop.change_batch = pad
    return None if _has_features(loop) else Cause("padding_ratio")


def nan_in_a_batch(loop: Loop) -> Cause | None:
    loop.change_batch = lambda step, x, y: (x * torch.nan if step == FAULTY_STEP else x, y)
    return Cause("nonfinite", phase="input", step=FAULTY_STEP) if _has_features(loop) else None


def nan_in_a_weight(loop: Loop) -> Cause:
    path, layer = _middle_layer(loop)
    weights = layer.get_parameter("weight").data.view(-1)
    loop.before_step = lambda step: step == FAULTY_STEP and weights[:1].fill_(torch.nan)
    return Cause("nonfinite", path, "parameter", FAULTY_STEP)


def float16_overflow(loop: Loop) -> Cause:
    path = _change_output(loop, lambda y: (1e6 * y).half().float() / 1e6)
    return Cause("nonfinite", path, "forward", FAULTY_STEP)


def fully_masked_row(loop: Loop) -> Cause:
    path = _change_output(loop, lambda y: y * torch.full_like(y, -torch.inf).softmax(-1))
    return Cause("nonfinite", path, "forward", FAULTY_STEP)


def sqrt_at_zero(loop: Loop) -> Cause:
    path = _change_output(loop, lambda y: y + (y - y).sqrt())
    return Cause("nonfinite", path, "backward", FAULTY_STEP)


def scaler_skips_every_update(loop: Loop) -> Cause:
    loop.has_scaler = True
    return Cause("nonfinite", _change_output(loop, lambda y: y + (y - y).sqrt()), "backward")


def corrupt_batch(loop: Loop) -> Cause:
    def corrupt(step: int, x: Tensor, y: Tensor) -> Batch:
        if step != 2 * FAULTY_STEP:
            return x, y
        if x.is_floating_point():
            return 30 * torch.randn_like(x), y
        return x, 1 - y if y.dim() == 1 else torch.randint_like(y, 128)

    loop.change_batch = corrupt
    return Cause("spike", step=2 * FAULTY_STEP)


FAULTS: dict[str, Callable[[Loop], Cause | None]] = {
    plant.__name__: plant
    for plant in (
        *(
            no_zero_grad,
            no_optimizer_step,
            left_in_eval_mode,
            detached_layer,
            layer_in_no_optimizer,
        ),
        *(small_updates_in_bfloat16, inputs_up_to_255, ranks_never_synchronize),
        *(growing_attention_logits, dead_units),
        *(one_class_is_rare, one_class_is_trained_as_another, mostly_padding),
        *(nan_in_a_batch, nan_in_a_weight, float16_overflow, fully_masked_row, sqrt_at_zero),
        *(scaler_skips_every_update, corrupt_batch),
    )
}

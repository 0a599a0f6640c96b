"""Optimizers that can run inside a step."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from tianshou.algorithm.optim import AdamOptimizerFactory, OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.engine.kernels import SPELT_OUT, multi_tensor
from tianshou_ext.tree import State


class _AdamSettings:
    """What is used of a plain `torch.optim.Adam`. Making a real one imports torch's compiler, which takes seconds."""

    def __init__(self, factory: AdamOptimizerFactory, count: int) -> None:
        group = {name: getattr(factory, name) for name in ("lr", "betas", "eps", "weight_decay")}
        group |= dict.fromkeys(("amsgrad", "maximize", "decoupled_weight_decay"), False)
        self.param_groups = [group | {"params": list(range(count))}]

    @staticmethod
    def suffices(factory: Any) -> bool:
        """Whether the factory makes a plain Adam. Settings out of their range are left to torch, which refuses them."""
        plain = type(factory) is AdamOptimizerFactory and factory.lr_scheduler_factory is None
        return (
            plain and min(factory.lr, factory.eps, factory.weight_decay, *factory.betas) >= 0 and max(factory.betas) < 1
        )

    def state_dict(self) -> State:
        return {"state": {}, "param_groups": copy.deepcopy(self.param_groups)}

    def load_state_dict(self, state: State) -> None:
        self.param_groups = state["param_groups"]


class Optimizer(nn.Module):
    """What a Tianshou optimizer factory builds, with gradient clipping.

    Adam and AdamW run as torch's fused kernel, with their moments and learning rate held as
    buffers, so they follow `to()` and can be compiled. Other optimizers run as they are.
    With `per_member`, the first axis of every parameter is an ensemble member, clipped on its own.
    Parameters that are also in `leave` are left to that module's optimizer.
    """

    lr: Tensor
    count: Tensor
    pace: Tensor

    def __init__(
        self,
        module: nn.Module,
        factory: OptimizerFactory,
        max_grad_norm: float | None = None,
        per_member: bool = False,
        leave: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.held = [p for p in module.parameters() if p.requires_grad]
        """The trainable parameters. Each has a place in the saved state, whether it is stepped or not."""
        left = set() if leave is None else set(leave.parameters())
        self._stepped = [i for i, parameter in enumerate(self.held) if parameter not in left]
        self.params = [self.held[i] for i in self._stepped]
        self._constrained = [part for part in module.modules() if getattr(part, "unit_weights", None) is True]
        self.max_grad_norm = max_grad_norm
        self.per_member = per_member
        self.clipped_apart: int | None = None
        """If set, the gradients before this index and the rest are clipped separately."""
        self.paced = False
        """Whether the parameters before `clipped_apart` take only the share `pace` of the learning rate."""
        self.field_decay = 0.0
        self.first_layers: list[Any] = [
            part for part in module.modules() if hasattr(part, "output_axis") and part.fields
        ]
        self.inner: Any
        self.scheduler: Any
        if _AdamSettings.suffices(factory) and self.held:
            self.inner = _AdamSettings(cast(AdamOptimizerFactory, factory), len(list(module.parameters())))
            self.scheduler = None
        else:
            self.inner, self.scheduler = factory.create_instances(module)
        group = self.inner.param_groups[0]
        self.fused = (
            type(self.inner) in (_AdamSettings, torch.optim.Adam, torch.optim.AdamW)
            and len(self.inner.param_groups) == 1
            and not (group["amsgrad"] or group["maximize"])
        )
        for name in SPELT_OUT:  # They are tried here, since a step that is being recorded cannot read a value.
            multi_tensor(name)
        device = self.held[0].device
        self.register_buffer("lr", torch.tensor(float(group["lr"]), device=device))
        if self.fused:
            vars(self.inner)["_opt_called"] = True  # Or its scheduler warns that it never steps.
            self.register_buffer("count", torch.zeros((), device=device))
            for i, parameter in enumerate(self.held):
                self.register_buffer(f"mean_{i}", torch.zeros_like(parameter))
                self.register_buffer(f"square_{i}", torch.zeros_like(parameter))
        self.register_buffer("pace", torch.ones((), device=device), persistent=False)

    def get_lr(self) -> float:
        return float(self.inner.param_groups[0]["lr"])

    def set_lr(self, lr: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.lr.fill_(lr)

    def advance_schedule(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()
            self.lr.fill_(self.get_lr())

    def apply_gradients(self, grads: Sequence[Tensor]) -> None:
        if self.max_grad_norm is not None:
            split = self.clipped_apart or len(grads)
            grads = [
                g for part in (grads[:split], grads[split:]) if part for g in self._clipped(part, self.max_grad_norm)
            ]
        self._step(grads)
        if self.field_decay:
            for layer in self.first_layers:
                self._shrink_fields(layer)
        for part in self._constrained:
            part.after_step()  # type: ignore[operator]

    def _shrink_fields(self, layer: Any) -> None:
        """A group lasso. Adam moves a weight by up to `lr` a step, so only a steady gradient keeps a field in use."""
        axis = layer.output_axis
        weights = layer.weight.narrow(-3 - axis, 0, layer.fields)
        size = weights.square().mean(axis, keepdim=True).sqrt()
        weights.mul_((1 - self.field_decay * self.lr / (size + 1e-12)).clamp(min=0))

    def _step(self, grads: Sequence[Tensor]) -> None:
        if not self.fused:
            for parameter, grad in zip(self.params, grads, strict=True):
                parameter.grad = grad
            self.inner.step()
            return
        group = self.inner.param_groups[0]
        moments = list(self._buffers.values())[2:]
        kernel = multi_tensor("_fused_adamw_" if group["decoupled_weight_decay"] else "_fused_adam_")
        count = self.count.add_(1)
        parts = [(slice(None), self.lr)]
        if self.paced:
            parts = [(slice(self.clipped_apart), self.lr * self.pace), (slice(self.clipped_apart, None), self.lr)]
        for part, lr in parts:
            if params := self.params[part]:
                kernel(
                    params,
                    [_laid_out_like(grad, parameter) for grad, parameter in zip(grads[part], params, strict=True)],
                    [moments[2 * i] for i in self._stepped[part]],
                    [moments[2 * i + 1] for i in self._stepped[part]],
                    [],
                    [count] * len(params),
                    lr=lr,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=False,
                )

    def _clipped(self, grads: Sequence[Tensor], limit: float) -> Sequence[Tensor]:
        # Not in place: autograd may hand the same tensor to two parameters.
        if self.per_member:
            norm = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
        else:
            norm = torch.linalg.vector_norm(torch.stack(multi_tensor("_foreach_norm")(list(grads))))
        scale = (limit / (norm + 1e-6)).clamp(max=1.0)
        if self.per_member:
            return [grad * scale.view(-1, *[1] * (grad.ndim - 1)) for grad in grads]
        return multi_tensor("_foreach_mul")(list(grads), scale)

    def get_extra_state(self) -> State:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"inner": self.inner.state_dict(), "scheduler": scheduler}

    def set_extra_state(self, state: State) -> None:
        state = copy.deepcopy(state)
        self.inner.load_state_dict(state["inner"])
        if self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])


def _laid_out_like(grad: Tensor, parameter: Tensor) -> Tensor:
    """The fused kernel walks raw memory, so a gradient must have its parameter's strides."""
    return grad.contiguous() if parameter.is_contiguous() else torch.empty_like(parameter).copy_(grad)


def minimize(loss: Tensor, *optimizers: Optimizer) -> None:
    """One step of each optimizer. No other parameter gets a gradient."""
    params = [parameter for optimizer in optimizers for parameter in optimizer.params]
    grads = torch.autograd.grad(loss, params, allow_unused=True, materialize_grads=True)
    with torch.no_grad():
        for optimizer in optimizers:
            optimizer.apply_gradients(grads[: len(optimizer.params)])
            grads = grads[len(optimizer.params) :]

"""Optimizers and target networks that can run inside a step."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from tianshou.algorithm.optim import AdamOptimizerFactory, OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.errors import warn_once
from tianshou_ext.tree import State


class _AdamSettings:
    """What is used of a plain `torch.optim.Adam`. Making a real one imports torch's compiler, which takes seconds."""

    def __init__(self, factory: AdamOptimizerFactory, count: int) -> None:
        group = {name: getattr(factory, name) for name in ("lr", "betas", "eps", "weight_decay")}
        group |= dict.fromkeys(("amsgrad", "maximize", "decoupled_weight_decay"), False)
        self.param_groups = [group | {"params": list(range(count))}]

    @staticmethod
    def suffices(factory: Any) -> bool:
        """Settings out of their range are left to torch, which refuses them."""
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
        """Each has a place in the saved state, whether it is stepped or not."""
        left = set() if leave is None else set(leave.parameters())
        self._stepped = [i for i, parameter in enumerate(self.held) if parameter not in left]
        self.params = [self.held[i] for i in self._stepped]
        self._constrained = [part for part in module.modules() if getattr(part, "unit_weights", None) is True]
        self.max_grad_norm, self.per_member = max_grad_norm, per_member
        self.clipped_apart: int | None = None
        """If set, the parameters before this one and the rest are clipped apart."""
        self.field_decay = 0.0
        self.first_layers: list[Any] = [
            part for part in module.modules() if hasattr(part, "output_axis") and part.fields
        ]
        self.inner: Any
        self.scheduler: Any
        self.inner, self.scheduler = (
            (_AdamSettings(cast(AdamOptimizerFactory, factory), len(list(module.parameters()))), None)
            if _AdamSettings.suffices(factory) and self.held
            else factory.create_instances(module)
        )
        group = self.inner.param_groups[0]
        self.fused = (
            type(self.inner) in (_AdamSettings, torch.optim.Adam, torch.optim.AdamW)
            and len(self.inner.param_groups) == 1
            and not (group["amsgrad"] or group["maximize"])
        )
        for name in _SPELT_OUT:  # They are tried here, since a step that is being recorded cannot read a value.
            _kernel(name)
        device = self.held[0].device
        self.register_buffer("lr", torch.tensor(float(group["lr"]), device=device))
        if self.fused:
            vars(self.inner)["_opt_called"] = True  # Or its scheduler warns that it never steps.
            self.register_buffer("count", torch.zeros((), device=device))
            for i, parameter in enumerate(self.held):
                self.register_buffer(f"mean_{i}", torch.zeros_like(parameter))
                self.register_buffer(f"square_{i}", torch.zeros_like(parameter))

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
        for layer in self.first_layers if self.field_decay else ():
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
        group, moments = self.inner.param_groups[0], list(self._buffers.values())[2:]
        kernel = _kernel("_fused_adamw_" if group["decoupled_weight_decay"] else "_fused_adam_")
        kernel(
            self.params,
            [_laid_out_like(grad, parameter) for grad, parameter in zip(grads, self.params, strict=True)],
            [moments[2 * i] for i in self._stepped],
            [moments[2 * i + 1] for i in self._stepped],
            [],
            [self.count.add_(1)] * len(grads),
            lr=self.lr,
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
            norm = torch.linalg.vector_norm(torch.stack(_kernel("_foreach_norm")(list(grads))))
        scale = (limit / (norm + 1e-6)).clamp(max=1.0)
        if self.per_member:
            return [grad * scale.view(-1, *[1] * (grad.ndim - 1)) for grad in grads]
        return _kernel("_foreach_mul")(list(grads), scale)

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


def _adam_formula(decoupled: bool) -> Callable[..., None]:
    """The fused kernel spelled out, so that the compiler can merge it with the backward pass."""

    def formula(params: Any, grads: Any, means: Any, squares: Any, _: Any, counts: Any, **given: Any) -> None:
        lr, beta1, beta2, decay = (given[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
        count = counts[0].double()
        # Stacked, these are worked out once. Apart, the compiler would repeat the powers for every weight.
        step_size, correction = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()]).float()
        for parameter, grad, mean, square in zip(params, grads, means, squares, strict=True):
            if decay and decoupled:
                parameter.mul_(1 - lr * decay)
            elif decay:
                grad = grad + decay * parameter
            mean.mul_(beta1).add_(grad, alpha=1 - beta1)
            square.mul_(beta2).add_(grad * grad, alpha=1 - beta2)
            parameter.sub_(step_size * mean / (square.sqrt() * correction + given["eps"]))

    return formula


_SPELT_OUT: dict[str, Callable[..., Any]] = {
    "_foreach_norm": lambda tensors, *_: [x.square().sum().sqrt() for x in tensors],
    "_foreach_mul": lambda tensors, factor: [x * factor for x in tensors],
    "_foreach_lerp_": lambda tensors, ends, share: [x.lerp_(end, share) for x, end in zip(tensors, ends, strict=True)],
    "_fused_adam_": _adam_formula(decoupled=False),
    "_fused_adamw_": _adam_formula(decoupled=True),
}
"""Torch's private multi-tensor kernels, in public operations."""


def _kernel(name: str) -> Callable[..., Any]:
    kernel = getattr(torch, name, None)
    if kernel is None or not _works_as_spelt_out(name, kernel):
        warn_once(f"torch {torch.__version__} lacks a kernel that speeds up the optimizers", f" ({name}).")
        return _SPELT_OUT[name]
    return kernel


@functools.cache
def _works_as_spelt_out(name: str, kernel: Callable[..., Any]) -> bool:
    """A later torch may give a private name other arguments, or another meaning."""

    def outcome(function: Callable[..., Any]) -> Tensor:
        a, b, c, d = ([row] for row in torch.linspace(0.1, 0.8, 8, device="cpu").view(4, 2).clone())
        two = torch.tensor(2.0, device="cpu")
        if name.startswith("_fused"):
            options = {"beta1": 0.5, "beta2": 0.75, "weight_decay": 0.1, "eps": 0.01, "amsgrad": False}
            function(a, b, c, d, [], [two], lr=two / 4, maximize=False, **options)
            return torch.cat(a + c + d)
        arguments = {"_foreach_norm": (), "_foreach_mul": (two,), "_foreach_lerp_": (b, 0.25)}[name]
        return (function(a, *arguments) or a)[0]

    try:
        with torch.no_grad():
            return torch.allclose(outcome(kernel), outcome(_SPELT_OUT[name]))
    except Exception:
        return False


def decompositions() -> dict[Any, Callable[..., Any]]:
    """What the compiler is given in place of the multi-tensor kernels, which it cannot fuse on CPU."""
    forms = {
        "_foreach_norm": "Scalar",
        "_foreach_mul": "Tensor",
        "_fused_adam_": "tensor_lr",
        "_fused_adamw_": "tensor_lr",
    }
    return {
        getattr(getattr(torch.ops.aten, name), form): _SPELT_OUT[name]
        for name, form in forms.items()
        if hasattr(torch, name)
    }


class Target(nn.Module):
    """A lagging copy of a network. It takes no gradient and stays in evaluation mode."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(source).requires_grad_(False).eval()
        self._pairs = list(self.net.parameters()), list(source.parameters())
        # Running statistics, such as batch norm's, are copied whole.
        self._stateful = [
            (copied, original)
            for copied, original in zip(self.net.modules(), source.modules(), strict=True)
            if original._buffers.keys() - original._non_persistent_buffers_set
        ]
        for module in self.net.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, tau: float = 1.0) -> None:
        """Move a share `tau` of the way to the source."""
        _kernel("_foreach_lerp_")(*self._pairs, tau)
        for copied, original in self._stateful:
            for buffer, value in zip(copied.buffers(False), original.buffers(False), strict=True):
                buffer.copy_(value)

"""The recurrent core that recurrent SAC and recurrent PPO share."""

from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from tianshou_ext.errors import UsageError
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.heads import Trunk
from tianshou_ext.nets.layers import MLP, LayerNorm
from tianshou_ext.tree import Tree

RNNKind = Literal["lstm", "gru"]


class RecurrentNet(nn.Module):
    """An encoder, then an LSTM or GRU, then a head.

    The head reads the encoding and the memory's output side by side, so its input size is the
    encoder's output size plus `rnn.hidden_size`. A critic's head for Box actions also gets the
    action, as a second argument: the memory never sees the action being scored.

    `norm` is applied to the memory's output. With `skip`, the encoder is a built-in one, and the head
    also reads what went into its layers.

    The encoder must accept both [batch, ...] and [batch, time, ...] observations.
    The state is one [batch, state_size] tensor, and zeros start an episode.
    """

    def __init__(
        self,
        encoder: nn.Module,
        rnn: nn.LSTM | nn.GRU,
        head: nn.Module,
        *,
        norm: nn.Module | None = None,
        skip: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(rnn, nn.LSTM | nn.GRU):
            raise UsageError(f"rnn must be a torch.nn.LSTM or GRU, not {type(rnn).__name__}.")
        if rnn.bidirectional or rnn.proj_size:
            raise UsageError("rnn must run forwards only, without projections: an agent cannot see ahead.")
        self.encoder = encoder
        self.rnn = rnn
        self.head = head
        self.norm = norm
        self.skip = skip
        self.state_size = rnn.hidden_size * rnn.num_layers * (2 if isinstance(rnn, nn.LSTM) else 1)

    def shares_memory(self, other: "RecurrentNet") -> bool:
        return (self.encoder, self.rnn, self.norm, self.skip) == (other.encoder, other.rnn, other.norm, other.skip)

    def _encode(self, obs: Tree) -> list[Tensor]:
        """The features that skip the RNN and go to the head. The last of them is also the RNN's input."""
        if not self.skip:
            return [self.encoder(obs)]
        trunk = cast(Trunk, self.encoder)
        inputs = trunk.encoder.forward(obs)
        return [inputs, trunk.mlp.forward(inputs)]

    def _features(self, skipped: list[Tensor], output: Tensor) -> Tensor:
        return torch.cat([*skipped, output if self.norm is None else self.norm(output)], -1)

    def unroll(self, obs: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features for the head, [batch, time, size], and the state after the last step."""
        skipped = self._encode(obs)
        rnn = self.rnn
        inputs = skipped[-1] if rnn.batch_first else skipped[-1].transpose(0, 1)
        layers = state.unflatten(1, (-1, rnn.hidden_size)).transpose(0, 1).contiguous()
        if isinstance(rnn, nn.LSTM):
            output, pair = rnn(inputs, (layers[: rnn.num_layers], layers[rnn.num_layers :]))
            layers = torch.cat(pair)
        else:
            output, layers = rnn(inputs, layers)
        output = output if rnn.batch_first else output.transpose(0, 1)
        return self._features(skipped, output), layers.transpose(0, 1).flatten(1)

    def step(self, obs: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """`unroll` for one observation per row, without the sequence kernel's cost of setting up."""
        skipped = self._encode(obs)
        output = skipped[-1]
        rnn = self.rnn
        cells = []
        layers = list(state.split(rnn.hidden_size, 1))
        weights: Any = rnn.all_weights
        for i in range(rnn.num_layers):
            if isinstance(rnn, nn.LSTM):
                output, cell = torch.lstm_cell(output, (layers[i], layers[rnn.num_layers + i]), *weights[i])
                cells.append(cell)
            else:
                output = torch.gru_cell(output, layers[i], *weights[i])
            layers[i] = output
        return self._features(skipped, output), torch.cat(layers[: rnn.num_layers] + cells, 1)

    def forward(self, obs: Tree, state: Tensor) -> tuple[Output, Tensor]:
        features, state = self.unroll(obs, state)
        return self.head(features), state


class Memory:
    """All of a `RecurrentNet` but its head. Networks made from the same one share it."""

    def __init__(self, trunk: Trunk, kind: RNNKind, size: int, layers: int, norm: bool, skip: bool) -> None:
        self.trunk = trunk
        self.skip = skip and bool(trunk.mlp.hidden)
        self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(trunk.out_size, size, layers)
        self.norm = LayerNorm(None, size) if norm else None
        self.out_size = (trunk.encoder.out_size if self.skip else 0) + trunk.out_size + size

    def with_head(self, head: nn.Module) -> RecurrentNet:
        for part in head.modules():
            if self.skip and isinstance(part, MLP):
                part.reading(self.trunk.encoder.out_size)
        return RecurrentNet(self.trunk, self.rnn, head, norm=self.norm, skip=self.skip)


def check_recurrent(net: nn.Module, role: str, memoryless: str) -> None:
    if not isinstance(net, RecurrentNet):
        raise UsageError(
            f"The {role} ({type(net).__name__}) has no memory that can be unrolled. Build it as "
            f"tianshou_ext.RecurrentNet(encoder, rnn, head), or use {memoryless}."
        )

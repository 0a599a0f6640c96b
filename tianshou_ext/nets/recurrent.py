"""The recurrent core that recurrent SAC and recurrent PPO share."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tianshou_ext.errors import UsageError
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.nets.heads import Trunk
from tianshou_ext.nets.own_encoder import OwnEncoder
from tianshou_ext.tree import Tree

RNNKind = Literal["lstm", "gru"]


class RecurrentNet(nn.Module):
    """An encoder, then an LSTM or GRU, then a head.

    The head reads the encoding and the memory's output side by side, so its input size is the
    encoder's output size plus `rnn.hidden_size`. A critic's head for Box actions also gets the
    action, as a second argument: the memory never sees the action being scored.

    The encoder must accept both [batch, ...] and [batch, time, ...] observations.
    The state is one [batch, state_size] tensor, and zeros start an episode.
    """

    def __init__(self, encoder: nn.Module, rnn: nn.LSTM | nn.GRU, head: nn.Module) -> None:
        super().__init__()
        if not isinstance(rnn, nn.LSTM | nn.GRU):
            raise UsageError(f"rnn must be a torch.nn.LSTM or GRU, not {type(rnn).__name__}.")
        if rnn.bidirectional or rnn.proj_size:
            raise UsageError("rnn must run forwards only, without projections: an agent cannot see ahead.")
        self.encoder, self.rnn, self.head = encoder, rnn, head
        self.state_size = rnn.hidden_size * rnn.num_layers * (2 if isinstance(rnn, nn.LSTM) else 1)

    def unroll(self, obs: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features for the head, [batch, time, size], and the state after the last step."""
        encoding, rnn = self.encoder(obs), self.rnn
        inputs = encoding if rnn.batch_first else encoding.transpose(0, 1)
        layers = state.unflatten(1, (-1, rnn.hidden_size)).transpose(0, 1).contiguous()
        if isinstance(rnn, nn.LSTM):
            output, pair = rnn(inputs, (layers[: rnn.num_layers], layers[rnn.num_layers :]))
            layers = torch.cat(pair)
        else:
            output, layers = rnn(inputs, layers)
        output = output if rnn.batch_first else output.transpose(0, 1)
        return torch.cat([encoding, output], -1), layers.transpose(0, 1).flatten(1)

    def step(self, obs: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """`unroll` for one observation per row, without the sequence kernel's cost of setting up."""
        output = encoding = self.encoder(obs)
        rnn, cells = self.rnn, []
        layers = list(state.split(rnn.hidden_size, 1))
        weights: Any = rnn.all_weights
        for i in range(rnn.num_layers):
            if isinstance(rnn, nn.LSTM):
                output, cell = torch.lstm_cell(output, (layers[i], layers[rnn.num_layers + i]), *weights[i])
                cells.append(cell)
            else:
                output = torch.gru_cell(output, layers[i], *weights[i])
            layers[i] = output
        return torch.cat([encoding, output], -1), torch.cat(layers[: rnn.num_layers] + cells, 1)

    def forward(self, obs: Tree, state: Tensor) -> tuple[Output, Tensor]:
        features, state = self.unroll(obs, state)
        return self.head(features), state


def memory_parts(
    first: Encoder | OwnEncoder, encoder_sizes: Sequence[int], kind: RNNKind, size: int, layers: int
) -> tuple[Trunk, nn.LSTM | nn.GRU, int]:
    """An encoder, its memory, and the size of the features that they give a head."""
    encoder = Trunk(first, encoder_sizes)
    rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(encoder.out_size, size, layers)
    return encoder, rnn, encoder.out_size + size


def check_recurrent(net: nn.Module, role: str, memoryless: str) -> None:
    if not isinstance(net, RecurrentNet):
        raise UsageError(
            f"The {role} ({type(net).__name__}) has no memory that can be unrolled. Build it as "
            f"tianshou_ext.RecurrentNet(encoder, rnn, head), or use {memoryless}."
        )

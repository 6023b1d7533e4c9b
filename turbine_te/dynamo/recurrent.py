"""torch's recurrent layers as scans. torch.export would write out every step, which fixes the length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# From the input's and the hidden state's shares of the gates, and the state, a cell makes the next state.
_Cell = Callable[..., list[Tensor]]


def _lstm_cell(given: Tensor, recalled: Tensor, _hidden: Tensor, memory: Tensor) -> list[Tensor]:
    write, keep, content, show = (given + recalled).chunk(4, -1)
    memory = keep.sigmoid() * memory + write.sigmoid() * content.tanh()
    return [show.sigmoid() * memory.tanh(), memory]


def _gru_cell(given: Tensor, recalled: Tensor, hidden: Tensor) -> list[Tensor]:
    given_parts, recalled_parts = given.chunk(3, -1), recalled.chunk(3, -1)
    reset, keep = ((given_parts[gate] + recalled_parts[gate]).sigmoid() for gate in (0, 1))
    content = (given_parts[2] + reset * recalled_parts[2]).tanh()
    return [content + keep * (hidden - content)]


def _one_direction(cell: _Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], has_biases: bool) -> Any:
    """The last state, and then the output. The weights are the input's, the state's, biases and a projection."""
    count = len(state)

    def step(*operands: Tensor) -> list[Tensor]:
        old, given, matrix, rest = operands[:count], operands[count], operands[count + 1], operands[count + 2 :]
        new = cell(given, linear(old[0], matrix, rest[0] if has_biases else None), *old)
        if len(rest) > has_biases:
            new[0] = linear(new[0], rest[-1])
        return [*(each.to(before.dtype) for each, before in zip(new, old, strict=True)), new[0].clone()]

    given = linear(x, weights[0], weights[2] if has_biases else None)
    return torch.ops.higher_order.scan(step, state, [given], (weights[1], *weights[2 + has_biases :]))


def _layers(original: Any, cell: _Cell, x: Tensor, start: Any, weights: Any, *settings: Any) -> Any:
    if not isinstance(weights, Sequence) or len(settings) != 6 or (settings[2] and settings[3]):
        return original(x, start, weights, *settings)  # a packed sequence, or active dropout
    has_biases, layers, _, _, is_bidirectional, is_batch_first = settings
    starts, directions = [start] if isinstance(start, Tensor) else start, 1 + is_bidirectional
    x, each_cell, ends = x.transpose(0, 1) if is_batch_first else x, len(weights) // (layers * directions), []
    for layer in range(layers):
        outputs = []
        for is_reversed, place in enumerate(range(layer * directions, (layer + 1) * directions)):
            state, own = [each[place].clone() for each in starts], weights[place * each_cell :][:each_cell]
            *end, output = _one_direction(cell, x.flip(0) if is_reversed else x, state, own, has_biases)
            outputs.append(output.flip(0) if is_reversed else output)
            ends.append(end)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*ends, strict=True))


_CELLS: dict[Any, _Cell] = {
    torch.lstm: _lstm_cell,
    torch.gru: _gru_cell,
    torch.rnn_tanh: lambda given, recalled, _: [(given + recalled).tanh()],
    torch.rnn_relu: lambda given, recalled, _: [(given + recalled).relu()],
}
SPELLINGS = {function: partial(_layers, function, cell) for function, cell in _CELLS.items()}

"""Convolution, with quicker gradients on a CPU for two kinds that are slow there.

oneDNN has a vectorised depthwise weight gradient only for kernels up to 3 columns wide; wider ones
fall back to code several times slower. So the gradient is taken in strips of 3 columns.
A convolution on a single pixel, as in a gate, takes half the time as a matrix product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_STRIP = 3


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, groups: int) -> Tensor:
    kernel = weight.shape[-1]
    depthwise = 1 < groups == x.shape[1] == weight.shape[0]
    learns_on_cpu = x.is_cpu and weight.requires_grad and torch.is_grad_enabled()
    if learns_on_cpu and x.shape[2:] == (1, 1) and kernel == groups == 1:
        return functional.linear(x.flatten(1), weight.flatten(1), bias)[..., None, None]
    if learns_on_cpu and depthwise and kernel > _STRIP and bias is None:
        result: Tensor = _WideDepthwise.apply(x, weight, stride)  # type: ignore[no-untyped-call]
        return result
    return functional.conv2d(x, weight, bias, stride, kernel // 2, 1, groups)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, of_weight: bool
) -> Tensor:
    results: list[Tensor] = torch.ops.aten.convolution_backward(
        *(grad, x, weight, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], x.shape[1]),
        [not of_weight, of_weight, False],
    )
    return results[of_weight]


class _WideDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        stride, kernel = ctx.stride, weight.shape[-1]
        batch, channels, height, width = x.shape
        pad = kernel // 2
        # Rows share their padding: one row's left margin is the right margin of the row above.
        rows, columns = height + 2 * pad, width + max(pad, _STRIP - 1)
        count = batch * rows * columns
        flat = x.new_zeros(count + kernel, channels)
        padded = flat[:count].view(batch, rows, columns, channels)
        padded[:, pad : pad + height, pad : pad + width] = x.permute(0, 2, 3, 1)
        spare_columns = (columns - _STRIP) // stride + 1 - grad.shape[-1]
        wide_grad = functional.pad(grad, (0, spare_columns)) if spare_columns else grad
        strip = weight.new_empty(channels, 1, kernel, _STRIP)
        result = torch.empty_like(weight)
        for start in (*range(0, kernel - _STRIP, _STRIP), kernel - _STRIP):
            # Starting later in the buffer shifts every row left without a copy.
            shifted = flat[start : start + count].view(padded.shape).permute(0, 3, 1, 2)
            part = _gradients(wide_grad, shifted, strip, stride, 0, of_weight=True)
            result[..., start : start + _STRIP] = part
        return _gradients(grad, x, weight, stride, pad, of_weight=False), result, None

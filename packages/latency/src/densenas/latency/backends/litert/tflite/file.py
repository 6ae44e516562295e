"""Collecting tensors and operators into a .tflite file, with LiteRT's own schema."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from densenas.core.errors import require
from densenas.latency.backends.litert.runtime import INSTALL

_SCHEMA_VERSION, _ALIGNMENT = 3, 16
# The version of an operator that first took signed bytes, where that is not 2.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "QUANTIZE": 1}
_FLOAT_VERSIONS = {"GATHER": 5}  # That which has a batch.
# Scales, zero points, and the axis that they run along.
Rounding = tuple[ArrayLike, ArrayLike, int]


@cache
def schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", INSTALL)


def _made(kind: str, **fields: object) -> Any:
    made = getattr(schema(), f"{kind}T")()
    vars(made).update(fields)
    return made


class _Buffer:
    """As the schema's own, but aligned: kernels read weights where they lie in the file."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self._content))
        data = builder.CreateByteVector(self._content)
        schema().BufferStart(builder)
        schema().BufferAddData(builder, data)
        return int(schema().BufferEnd(builder))


class TfliteFile:
    """Tensors go by their numbers."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: dict[tuple[str, int], int] = {}
        self._buffers: list[Any] = [_made("Buffer")]

    def _buffer(self, content: bytes) -> int:
        self._buffers.append(_Buffer(content))
        return len(self._buffers) - 1

    def tensor(
        self,
        name: str,
        dims: Sequence[int],
        dtype: str,
        rounding: Rounding | None = None,
        buffer: int = 0,
    ) -> int:
        """A size of -1 is dynamic."""
        made = _made("Tensor", name=name, shape=[*map(abs, dims)], buffer=buffer)
        made.type = getattr(schema().TensorType, dtype.upper())
        made.shapeSignature = list(dims) if -1 in dims else None
        if rounding:
            made.quantization = _made(
                "QuantizationParameters",
                scale=np.array(rounding[0], np.float32, ndmin=1),
                zeroPoint=np.array(rounding[1], np.int64, ndmin=1),
                quantizedDimension=rounding[2],
            )
        self.tensors.append(made)
        return len(self.tensors) - 1

    def constant(self, name: str, values: NDArray[Any], rounding: Rounding | None = None) -> int:
        buffer = self._buffer(values.tobytes())
        return self.tensor(name, values.shape, values.dtype.name, rounding, buffer)

    def operator(
        self,
        name: str,
        inputs: Sequence[int],
        output: int | list[int],
        options: str = "",
        **fields: object,
    ) -> None:
        in_int8 = self.tensors[inputs[0]].type == schema().TensorType.INT8
        code = name, _INT8_VERSIONS.get(name, 2) if in_int8 else _FLOAT_VERSIONS.get(name, 1)
        index = self._codes.setdefault(code, len(self._codes))
        outputs = output if isinstance(output, list) else [output]
        made = _made("Operator", opcodeIndex=index, inputs=list(inputs), outputs=outputs)
        if options:
            made.builtinOptionsType = getattr(schema().BuiltinOptions, f"{options}Options")
            made.builtinOptions = _made(f"{options}Options", **fields)
        self._operators.append(made)

    def _by_name(self, numbers: Sequence[int]) -> list[Any]:
        return [_made("TensorMap", name=self.tensors[n].name, tensorIndex=n) for n in numbers]

    def to_bytes(self, source: int, results: Sequence[int], metadata: Mapping[str, bytes]) -> bytes:
        codes = []
        for name, version in self._codes:
            number = getattr(schema().BuiltinOperator, name)
            fields = {"builtinCode": number, "deprecatedBuiltinCode": min(number, 127)}
            codes.append(_made("OperatorCode", version=version, **fields))
        graph = _made(
            "SubGraph",
            name="main",
            tensors=self.tensors,
            operators=self._operators,
            inputs=[source],
            outputs=[*results],
        )
        ends = {"inputs": self._by_name([source]), "outputs": self._by_name(results)}
        model = _made(
            "Model",
            version=_SCHEMA_VERSION,
            description="densenas",
            operatorCodes=codes,
            subgraphs=[graph],
            signatureDefs=[_made("SignatureDef", signatureKey="serving_default", **ends)],
            metadata=[
                _made("Metadata", name=key, buffer=self._buffer(content))
                for key, content in metadata.items()
            ],
            buffers=self._buffers,
        )
        builder = require("flatbuffers", INSTALL).Builder(2**16)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

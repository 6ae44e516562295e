"""Building, keeping and loading TensorRT engines, from 8.5 to 11.

Versions differ in `_network_flags`, `_set_precision`, `_set_effort` and `check_supported`.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from densenas.core.cards import Card
from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.storage.writing import write_atomic
from densenas.latency.backends.tensorrt.messages import (
    logger_for,
    show_warnings,
    why_it_cannot_start,
)
from densenas.latency.timing.gpu.streams import (
    MEMORY_FIX,
    ran_out_of_memory,
    release_training_memory,
)
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.machine import this_machine
from densenas.latency.timing.runner import fixed_dims
from densenas.latency.timing.runtime import RuntimeSettings

MAX_BYTES = 8 * 2**30
_DIGEST_BYTES = 32
_QUOTED_LINES = 8


def read_engine(path: Path) -> bytes | None:
    """None if it is missing or damaged: an engine holds native code, and is easily built again."""
    try:
        content = path.read_bytes()
        path.touch()
    except OSError:
        return None
    engine = content[_DIGEST_BYTES:]
    return engine if hashlib.sha256(engine).digest() == content[:_DIGEST_BYTES] else None


def keep_engine(path: Path, engine: bytes) -> None:
    """Makes room by removing the engines that have not been used for longest."""
    write_atomic(path, hashlib.sha256(engine).digest() + engine)
    with suppress(FileNotFoundError):  # Another card's process is making room too.
        files = [(file.stat(), file) for file in path.parent.glob("*.engine")]
        total = 0
        for status, file in sorted(files, key=lambda item: -item[0].st_mtime_ns):
            if (total := total + status.st_size) > MAX_BYTES:
                file.unlink()


def check_supported(version: str, card: Card) -> None:
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < (8, 5):
        raise UnavailableError(f"TensorRT {version} is too old. Install 8.5 or later.")
    oldest = (7, 5) if release >= (10, 5) else (7, 0) if release >= (10, 0) else (0, 0)
    if card.capability < oldest:
        advice = install_advice(["tensorrt"], this_machine(), card)
        raise UnavailableError(f"TensorRT {version} does not support the {card.name}. {advice}")


def _network_flags(trt: Any) -> int:
    """From 10 on, the graph's own types set the precision. 8.6 has no such mode."""
    flags = trt.NetworkDefinitionCreationFlag
    typed = hasattr(flags, "STRONGLY_TYPED")
    return 1 << int(flags.STRONGLY_TYPED if typed else flags.EXPLICIT_BATCH)


def _set_precision(trt: Any, config: Any, network: Any, precision: str) -> None:
    # TF32 is on unless it is cleared.
    (config.set_flag if precision == "tf32" else config.clear_flag)(trt.BuilderFlag.TF32)
    typed = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
    if precision == "fp16" and not typed:
        config.set_flag(trt.BuilderFlag.FP16)
    # Without a calibrator, 8.6 wants this flag exactly when the graph itself rounds.
    kinds = (network.get_layer(index).type for index in range(network.num_layers))
    if not typed and trt.LayerType.QUANTIZE in kinds:
        config.set_flag(trt.BuilderFlag.INT8)


def _set_effort(trt: Any, config: Any, level: int) -> None:
    if not str(trt.__version__).startswith("8.5."):
        config.builder_optimization_level = level
    elif level != 3:
        raise DensenasError("TensorRT 8.5 has no --optimization-level. Leave it out.")


@dataclass
class _Shared:
    """What all of a process's builds for one card share.

    TensorRT loads its kernels when a builder is made and unloads them with the last one, which
    takes about 5 s on 8.6.
    """

    builder: Any = None
    runtime: Any = None
    timings: Any = None
    first_config: Any = None  # It made `timings`.
    # Timings that were taken while tactics were skipped must not outlive the process.
    tainted: bool = False


@lru_cache(maxsize=None)
def _shared(trt: Any, gpu: int | None, timing_cache: Path) -> _Shared:
    return _Shared()


@dataclass
class Engines:
    """`trt` is the imported module, and `timing_cache` a file that outlives the process."""

    trt: Any
    settings: RuntimeSettings
    timing_cache: Path

    @property
    def _shared(self) -> _Shared:
        return _shared(self.trt, self.settings.gpu, self.timing_cache)

    @property
    def skipped_tactics(self) -> bool:
        return self._shared.tainted

    def checked(self, result: Any, action: str, fix: str = "") -> Any:
        """TensorRT reports a failure as None or False, and only logs the reason."""
        if result is not None and result is not False:
            return result
        logger = logger_for(self.trt)
        logged, logger.lines = " | ".join(logger.lines[-_QUOTED_LINES:]) or "(empty)", []
        fix = MEMORY_FIX if ran_out_of_memory(logged) else fix
        raise DensenasError(f"TensorRT could not {action}. Its log: {logged} {fix}".strip())

    def _start(self, kind: Any) -> Any:
        try:
            started = kind(logger_for(self.trt))
        except TypeError:  # How the bindings report a null object.
            started = None
        return self.checked(started, "start", why_it_cannot_start(self.trt))

    def parse(self, builder: Any, model: bytes | Path) -> tuple[Any, Any]:
        """The network, and its parser, which holds the weights until the build is done."""
        network = self.checked(builder.create_network(_network_flags(self.trt)), "make a network")
        logger = logger_for(self.trt)
        parser = self.trt.OnnxParser(network, logger)
        # Weights kept beside a file are only found through its path.
        if not (
            parser.parse_from_file(str(model)) if isinstance(model, Path) else parser.parse(model)
        ):
            logger.lines += [str(parser.get_error(index)) for index in range(parser.num_errors)]
            self.checked(None, "read the graph", "Check that it is a whole, valid ONNX file.")
        return network, parser

    def configure(self, builder: Any, network: Any, batch_range: tuple[int, int] | None) -> Any:
        trt, settings = self.trt, self.settings
        config = self.checked(builder.create_builder_config(), "make a configuration")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mb << 20)
        _set_effort(trt, config, settings.optimization_level)
        _set_precision(trt, config, network, settings.precision)
        profile = None
        for tensor in map(network.get_input, range(network.num_inputs)):
            best = fixed_dims(tensor.name, list(tensor.shape), settings.batch_size)
            if best != tuple(tensor.shape):
                if profile is None:
                    profile = self.checked(builder.create_optimization_profile(), "make a profile")
                least, most = batch_range or (best[0], best[0])
                profile.set_shape(tensor.name, (least, *best[1:]), best, (most, *best[1:]))
        if profile is not None:
            self.checked(config.add_optimization_profile(profile) >= 0, "use the batch range")
        return config

    def build(self, model: bytes | Path, batch_range: tuple[int, int] | None = None) -> bytes:
        """A serialised engine, tuned for the settings' batch size."""
        shared = self._shared
        release_training_memory()
        if shared.builder is None:
            shared.builder = self._start(self.trt.Builder)
        builder = shared.builder
        network, _parser = self.parse(builder, model)
        config = self.configure(builder, network, batch_range)
        stale = f"Delete {self.timing_cache}."
        if shared.timings is None:
            stored = self.timing_cache.read_bytes() if self.timing_cache.exists() else b""
            made = self.checked(config.create_timing_cache(stored), "read its timing cache", stale)
            shared.timings, shared.first_config = made, config
        timings = shared.timings
        self.checked(config.set_timing_cache(timings, False), "use its timing cache", stale)
        engine = self.checked(
            builder.build_serialized_network(network, config),
            "build the engine",
            "If no tactic fitted, raise --workspace-mb.",
        )
        shared.tainted |= show_warnings(self.trt)
        if not shared.tainted:
            grown = self.checked(timings.serialize(), "save its timing cache")
            write_atomic(self.timing_cache, bytes(grown))
        return bytes(engine)

    def built(self, model: bytes) -> bytes:
        """The engine from an earlier build of this graph with these settings, or else a new one."""
        names = "batch_size", "precision", "workspace_mb", "optimization_level"
        key = hashlib.sha256(repr([getattr(self.settings, n) for n in names]).encode() + model)
        path = self.timing_cache.with_suffix(".engines") / f"{key.hexdigest()[:32]}.engine"
        if (engine := read_engine(path)) is None:
            engine = self.build(model)
            if not self.skipped_tactics:
                keep_engine(path, engine)
        return engine

    def load(self, serialised: bytes) -> Any:
        if self._shared.runtime is None:
            self._shared.runtime = self._start(self.trt.Runtime)
        runtime = self._shared.runtime
        return self.checked(
            runtime.deserialize_cuda_engine(serialised),
            "load the engine",
            "An engine only works on the TensorRT version and the kind of card that built it: "
            "build it here with `densenas export trt --force`.",
        )

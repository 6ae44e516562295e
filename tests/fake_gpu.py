"""Strict doubles of pycuda and TensorRT. They check the calling code, and prove nothing of a card.

Work is queued, and computed by ONNX Runtime when the stream is synchronised.
"""

import enum
import importlib.machinery
import itertools
import sys
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from densenas.core import cards
from densenas.core.cards import Card


class Device:
    def __init__(self):
        self.memory, self.queue = weakref.WeakValueDictionary(), []
        self.current, self.clock_ms, self.next_address = 0, 0.0, 4096
        self.allocations_left = np.inf
        self.build_log, self.start_error = [], None
        self.profile = [("0.conv + 0.relu", 0.3), ("1.depthwise", 0.4)]
        # How often the primary context is retained, and how often it has been destroyed.
        self.retained = self.contexts_lost = 0

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


def module(name, **members):
    made = ModuleType(name)
    made.__dict__.update(members)
    return made


def pycuda_driver(device):
    class Allocation:
        def __init__(self, size):
            assert device.current, "no context"
            device.allocations_left -= 1
            if device.allocations_left < 0:
                raise MemoryError("cuMemAlloc failed: out of memory")
            self.address = device.next_address = device.next_address + 4096
            self.bytes, self.written = bytearray(size), False
            device.memory[self.address] = self

        def __int__(self):
            return self.address

    class Event:
        def record(self, stream):
            assert stream.handle == 7
            self.ms = None
            device.queue.append(lambda: setattr(self, "ms", device.clock_ms))

        synchronize = staticmethod(device.synchronize)

        def time_till(self, end):
            assert end.ms is not None, "an event was read before synchronisation"
            return end.ms - self.ms

    def upload(target, source, stream):
        assert source.nbytes == len(target.bytes), "wrong size"
        device.queue.append(lambda: vars(target).update(bytes=source.tobytes(), written=True))

    def download(out, source):
        assert not device.queue, "memory was read before synchronisation"
        assert out.nbytes == len(source.bytes), "wrong size"
        out[...] = np.frombuffer(source.bytes, out.dtype).reshape(out.shape)

    class PrimaryContext:
        def __init__(self):
            device.retained += 1

        def push(self):
            device.current += 1

        def pop(self):
            device.current -= 1

        def __del__(self):
            device.retained -= 1
            device.contexts_lost += not device.retained

    return module(
        "pycuda.driver",
        init=lambda: None,
        Device=lambda index: SimpleNamespace(retain_primary_context=PrimaryContext),
        Stream=lambda: SimpleNamespace(handle=7, synchronize=device.synchronize),
        Event=Event,
        mem_alloc=Allocation,
        memcpy_htod_async=upload,
        memcpy_dtoh=download,
    )


def dims_of(value):
    return tuple(d.dim_value or -1 for d in value.type.tensor_type.shape.dim)


class Context:
    profiler = None

    def __init__(self, engine, device):
        self.engine, self.device = engine, device
        self.addresses, self.batch, self.session = {}, None, None

    def set_input_shape(self, name, dims):
        self.batch = dims[0]
        return self.engine.least <= dims[0] <= self.engine.most

    def get_tensor_shape(self, name):
        return (self.batch or -1, *self.engine.get_tensor_shape(name)[1:])

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, handle):
        assert handle == 7, "not the backend's own stream"
        assert self.addresses.keys() == self.engine.shapes.keys(), "an unbound tensor"
        self.device.queue.append(self._compute)
        if self.profiler:
            assert type(self.profiler).__base__.__name__ == "IProfiler"
            for name, ms in self.device.profile:
                self.profiler.report_layer_time(name, ms)
        return True

    def _compute(self):
        source, *targets = (self.device.memory[self.addresses[name]] for name in self.engine.shapes)
        assert source.written, "the input was never written"
        if self.session is None or source.bytes is not self.seen:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            options.add_session_config_entry("session.x64quantprecision", "1")
            self.session = self.session or onnxruntime.InferenceSession(self.engine.model, options)
            images = np.frombuffer(source.bytes, self.engine.takes).reshape(
                self.get_tensor_shape("images")
            )
            for target, found in zip(
                targets, self.session.run(None, {"images": images}), strict=True
            ):
                assert found.nbytes == len(target.bytes), "wrong size"
                self.seen, target.bytes = source.bytes, found.tobytes()
        self.device.clock_ms += 0.5 + self.engine.ms


def tensorrt(device, version):
    """The module as 8.6, 10 or 11 shapes it."""
    major = int(version.split(".")[0])
    creation = {
        8: ["EXPLICIT_BATCH"],
        10: ["EXPLICIT_BATCH", "STRONGLY_TYPED"],
        11: ["STRONGLY_TYPED"],
    }
    creation_flag = enum.IntEnum("Creation", creation[major], start=0)
    builder_flag = enum.Enum("BuilderFlag", ["TF32", "FP16", "INT8"] if major < 11 else ["TF32"])
    mode, builds = enum.Enum("Mode", ["INPUT", "OUTPUT"]), []

    made = []

    class Engine:
        def __init__(self, least, most, model):
            graph = onnx.load_from_string(model).graph
            self.least, self.most, self.model = int(least), int(most), model
            self.shapes = {value.name: dims_of(value) for value in (*graph.input, *graph.output)}
            self.num_io_tensors = len(self.shapes)
            self.takes = onnx.helper.tensor_dtype_to_np_dtype(
                graph.input[0].type.tensor_type.elem_type
            )
            kernels = [t.dims for t in graph.initializer if len(t.dims) > 1]
            self.ms = sum(0.1 + np.prod(dims) / 1e3 for dims in kernels)
            self.get_tensor_name, self.get_tensor_shape = (
                list(self.shapes).__getitem__,
                self.shapes.get,
            )

        def get_tensor_mode(self, name):
            return mode.INPUT if name == "images" else mode.OUTPUT

        def get_tensor_dtype(self, name):
            return SimpleNamespace(
                name="UINT8" if name == "images" and self.takes == np.uint8 else "FLOAT"
            )

        def create_execution_context(self):
            return Context(self, device)

    class Config:
        def __init__(self):
            self.flags, self.range, self.cache = {builder_flag.TF32}, None, None
            self.set_flag, self.clear_flag = self.flags.add, self.flags.discard

        def set_memory_pool_limit(self, pool, size):
            self.workspace = size

        def add_optimization_profile(self, profile):
            self.range = profile.range
            return 0

        def create_timing_cache(self, stored):
            made.append("timing cache")
            return SimpleNamespace(stored=stored, serialize=lambda: stored + b"+")

        def set_timing_cache(self, cache, ignore_mismatch):
            self.cache = cache.stored
            return True

    class Profile:
        def set_shape(self, name, least, best, most):
            assert least <= best <= most
            self.range = least[0], most[0]

    class Builder:
        create_builder_config, create_optimization_profile = Config, Profile

        def __init__(self, logger):
            assert device.current, "no context"
            if device.start_error:
                logger.log(1, device.start_error)
                raise TypeError("pybind11::init(): factory function returned nullptr")
            made.append("builder")
            self.logger, self.context = logger, device.contexts_lost

        def create_network(self, flags):
            assert self.context == device.contexts_lost, "the builder outlived its context"
            assert flags == 1 << creation_flag[creation[major][-1]]
            return SimpleNamespace(num_inputs=1)

        def build_serialized_network(self, network, config):
            half = any(t.data_type == onnx.TensorProto.FLOAT16 for t in network.graph.initializer)
            assert ("FP16" in {flag.name for flag in config.flags}) == (half and major == 8)
            rounds = any(node.op_type == "QuantizeLinear" for node in network.graph.node)
            if major == 8 and rounds != (builder_flag.INT8 in config.flags):
                return self.logger.log(1, "Calibration failure occurred with no scaling factors")
            builds.append(config)
            for line in device.build_log:
                self.logger.log(2, line)
            batch = network.get_input(0).shape[0]
            least, most = config.range if batch < 0 else (batch, batch)
            return f"{version} {least} {most} ".encode() + network.model

    def parser(network, logger):
        def parse(model):
            network.model, network.graph = model, onnx.load_from_string(model).graph
            network.num_layers = len(nodes := network.graph.node)
            network.get_layer = lambda index: SimpleNamespace(type=nodes[index].op_type)
            shape = dims_of(network.graph.input[0])
            network.get_input = lambda index: SimpleNamespace(name="images", shape=shape)
            return True

        return SimpleNamespace(parse=parse)

    def runtime(logger):
        context = device.contexts_lost

        def deserialize(engine):
            assert context == device.contexts_lost, "the runtime outlived its context"
            built_by, *rest = engine.split(b" ", 3)
            if built_by.decode() != version:
                return logger.log(1, "Version tag does not match")
            return Engine(*rest)

        return SimpleNamespace(deserialize_cuda_engine=deserialize)

    return module(
        "tensorrt",
        __version__=version,
        ILogger=type("ILogger", (), {"Severity": SimpleNamespace(WARNING=2)}),
        IProfiler=type("IProfiler", (), {}),
        NetworkDefinitionCreationFlag=creation_flag,
        BuilderFlag=builder_flag,
        LayerType=SimpleNamespace(QUANTIZE="QuantizeLinear"),
        TensorIOMode=mode,
        MemoryPoolType=SimpleNamespace(WORKSPACE=0),
        Builder=Builder,
        OnnxParser=parser,
        Runtime=runtime,
        builds=builds,
        made=made,
    )


def nvml(others_percent):
    """A card under a desktop, which others keep that busy. Our own work shows in two readings."""
    loads = itertools.cycle([100, max(60, others_percent), *[others_percent] * 30])
    return module(
        "pynvml",
        NVMLError=KeyError,
        NVML_CLOCK_SM=1500,
        NVML_CLOCK_MEM=5000,
        NVML_TEMPERATURE_GPU=84,
        nvmlDeviceGetPowerUsage=lambda handle: 250_000,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByPciBusId={TITAN.pci_bus_id: 1}.get,
        nvmlDeviceGetClockInfo=lambda handle, kind: kind,
        nvmlDeviceGetTemperature=lambda handle, kind: kind,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: range(14),
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=next(loads)),
    )


def write_interpreter(path, card, version, others_percent=0):
    """A Python that has the doubles of a card, TensorRT, pycuda and NVML, and has no densenas."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        f"from fake_gpu import Card, become_device\n"
        f"become_device({card!r}, {version!r}, {others_percent})\nexec(sys.argv[-1])\n"
    )
    Path(path).chmod(0o755)


def become_device(card, version, others_percent):
    device = Device()
    doubles = [tensorrt(device, version), module("pycuda"), pycuda_driver(device)]
    doubles.append(nvml(others_percent))
    for double in doubles:
        double.__spec__ = importlib.machinery.ModuleSpec(double.__name__, None)
    cards._query_cards = lambda: [card]
    for name in [name for name in sys.modules if name.startswith("densenas")]:
        del sys.modules[name]
    sys.modules.update({each.__name__: each for each in (*doubles, cards)})


TITAN = Card(0, "TITAN Xp", (6, 1), "CUDA 12.6", "0000:01:00.0")
CURRENT = Card(0, "RTX 5090", (12, 0), "CUDA 13.0", "0000:01:00.0")

"""What to measure with, and what a measurement was taken under."""

from typing import Annotated, Literal, cast

from pydantic import Field

from densenas.core.graphs.quantization import Int8Form, portable_form
from densenas.core.storage.files import cache_folder
from densenas.core.storage.records import Record, added, differences
from densenas.latency.timing.runtime import RuntimeSettings

BackendName = Literal["torch", "onnxruntime", "tensorrt", "openvino", "litert"]
Precision = Literal["fp32", "tf32", "fp16", "int8"]
_FrameSide = Annotated[int, Field(ge=1, le=16384)]
FrameSize = tuple[_FrameSide, _FrameSide]
_Fps = Annotated[float, Field(ge=1, le=1000)]
_OF_FRAMES = {"frame_size", "fps"}
METHOD = "interleaved-bursts/quiet-10th-percentile/framed-ops/1"


class BackendSettings(Record):
    """What to time networks with."""

    backend: BackendName | None = None
    """The runtime. By default, the best one that is installed."""
    gpu: int | None = Field(default=None, ge=0)
    """The number of the card. None is the CPU."""
    batch_size: int = Field(default=1, ge=1, le=4096)
    """Images in one timed call."""
    precision: Precision = "fp32"
    """The number format. TF32 and FP16 need a GPU."""
    threads: int = Field(default=1, ge=1, le=1024)
    """The runtime's CPU threads."""
    cuda_graphs: bool = False
    """Replay each network as a CUDA graph, which removes the cost of launching its kernels."""
    workspace_mb: int = Field(default=2048, ge=1)
    """TensorRT's scratch memory."""
    optimization_level: int = Field(default=3, ge=0, le=5)
    """How hard TensorRT looks for quick kernels, from 0 to 5."""
    layout: Literal["channels_last", "channels_first"] | None = None
    """The torch backend's memory layout. By default, a short measurement chooses on a card."""
    int8_form: Int8Form | None = None
    """How INT8 is rounded. The default is the backend's form that is right on any CPU."""
    frame_size: FrameSize | None = None
    """The height and width of the camera's frames. With it, times include resizing a frame."""
    fps: _Fps | None = None
    """Calls in a second. With it, networks are timed at that pace, and not back to back."""

    def for_runtime(self, exact_sums: bool) -> RuntimeSettings:
        values = self.model_dump(exclude={"backend", "int8_form", *_OF_FRAMES})
        return RuntimeSettings(**values, exact_sums=exact_sums, cache_folder=str(cache_folder()))


class Conditions(Record):
    """Everything that decides a latency.

    `options` holds the backend's own settings, and `system` the device's, such as its governor.
    """

    device: str
    on_gpu: bool
    backend: BackendName
    versions: dict[str, str]
    batch_size: int = Field(ge=1)
    precision: Precision
    threads: int
    options: dict[str, bool | int | str]
    method: str = METHOD
    system: dict[str, str] = added({})
    frame_size: FrameSize | None = added(None)
    fps: _Fps | None = added(None)

    def __str__(self) -> str:
        threads = "" if self.on_gpu else f", {self.threads} thread{'s' * (self.threads > 1)}"
        frames = ", from frames of {}x{}".format(*self.frame_size) if self.frame_size else ""
        pace = f", at {self.fps:g} frames a second" if self.fps else ""
        batch = f"batch {self.batch_size}{threads}{frames}{pace}"
        return f"{self.backend} on {self.device}, {self.precision}, {batch}"

    @property
    def int8_form(self) -> Int8Form | None:
        return cast(Int8Form | None, self.options.get("int8_form"))

    def in_form(self, form: Int8Form | None) -> "Conditions":
        return self.replace(options={**self.options, "int8_form": form}) if form else self

    @property
    def portable(self) -> "Conditions":
        """With the INT8 form that takes the same time, and is right on any CPU."""
        return self.in_form(self.int8_form and portable_form(self.int8_form))

    def differences(self, now: "Conditions") -> list[str]:
        """In how networks are timed. What an earlier release did not record cannot differ."""
        known = {key: now.system.get(key) for key in self.system}
        device = self.device if self.is_of(now.device) else now.device
        before, after = (each.portable.model_dump(exclude=_OF_FRAMES) for each in (self, now))
        return differences(
            before | {"system": self.system}, after | {"system": known, "device": device}
        )

    def frame_differences(self, now: "Conditions") -> list[str]:
        """In what a time covers, and in the pace of the calls."""
        old, new = self._frame_flags, now._frame_flags
        return [
            f"{flag} was {old[flag]}, now {new[flag]}" for flag in old if old[flag] != new[flag]
        ]

    @property
    def _frame_flags(self) -> dict[str, str]:
        return {
            "--frame-size": "x".join(map(str, self.frame_size or ["not given"])),
            "--fps": f"{self.fps:g}" if self.fps else "not given",
        }

    def is_of(self, device: str) -> bool:
        """Earlier releases named a processor without its board."""
        return device == self.device or device.endswith(f" ({self.device})")

    def settings(self, gpu: int) -> BackendSettings:
        """The settings that reproduce these conditions, on card `gpu` if they need one."""
        values = {**dict(self), **self.portable.options, "gpu": gpu if self.on_gpu else None}
        known = {key: values[key] for key in BackendSettings.model_fields if key in values}
        return BackendSettings.parse(known, "The table's conditions")

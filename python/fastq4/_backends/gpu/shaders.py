"""Compiles each back end's kernels on first use, and chooses their workgroup sizes."""

import abc
import time
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from ..._core.formats import BY_CODE
from .properties import DeviceProperties, Unusable
from .tuning import Tuning

# In the first kernels, a simdgroup (Metal) or a workgroup (Vulkan) computes one work item. The
# second, and those whose names end in "_tiled", have a workgroup for each. The rest have a thread.
_COOPERATIVE_KERNELS = ("matvec", "matvec_batch", "softmax")
_WORKGROUP_KERNELS = ("attention", "rms_norm", "prepare_heads", "sort_slots")
_WORKGROUP_SIZE, _TILE_THREADS = 256, 128

MAX_TILED_DIM = 256  # the largest head size that `attention_tiled` takes


class Variant(NamedTuple):
    """What a kernel is specialized for: macros in Metal, specialization constants in Vulkan."""

    format: int = 0  # the weight format's code
    alignment: int = 0  # of every block of weights; 0 if the kernel reads none
    loads_vec4: bool = False  # whether four activations, keys or values can be loaded at once
    dim: int = 0  # the head size, rounded up to a multiple of 32
    kv_type: int = 0  # of the keys and values: F32, F16 or Q8_HEAD
    is_split: bool = False  # whether the weights have the layout of split_rows.py
    has_short_rows: bool = False  # whether one simdgroup is enough for a row of `rms_norm`
    has_half_tiles: bool = False  # whether `matvec_tiled` may round its inputs to float16


NO_VARIANT = Variant()
KernelVariant = tuple[str, Variant]  # names one pipeline


class Pipeline(NamedTuple):
    handle: Any
    workgroup_size: int
    threads_per_item: int
    has_simdgroups: bool = True  # False if a Metal kernel has one thread in place of each


class Shaders(abc.ABC):
    """The pipelines of one device, cached by kernel name and variant."""

    offset_type: ClassVar[str]  # the `struct` code of the kernels' signed byte offsets

    def __init__(
        self, native: Any, device: Any, properties: DeviceProperties, tuning: Tuning
    ) -> None:
        self.tuning = tuning
        self._native, self._device, self._properties = native, device, properties
        self._pipelines: dict[KernelVariant, Pipeline | None] = {}
        self.libraries: dict[tuple[str, str], Any] = {}
        self.compile_seconds = 0.0
        self.is_right: dict[KernelVariant, bool] = {}  # what the self-check has found so far

    def key(self, kernel: str, variant: Variant) -> KernelVariant:
        return kernel, self._relevant_fields(variant)

    def keys_of(self, pipelines: Iterable[Pipeline]) -> list[KernelVariant]:
        wanted = set(pipelines)
        return [key for key, pipeline in self._pipelines.items() if pipeline in wanted]

    def pipeline(self, kernel: str, variant: Variant = NO_VARIANT) -> Pipeline:
        found = self.tiled_pipeline(kernel, variant)
        assert found, "only a tiled kernel can be unsupported"
        return found

    def tiled_pipeline(self, kernel: str, variant: Variant) -> Pipeline | None:
        """Like `pipeline`, but None if the device lacks the threads or instructions for tiles."""
        key = self.key(kernel, variant)
        if key not in self._pipelines:
            start = time.perf_counter()
            try:
                self._pipelines[key] = self._create(*key)
            except RuntimeError as error:
                remedy = "update the system, and report this message if it persists"
                raise Unusable(f"{kernel}: {error}", remedy) from None
            self.compile_seconds += time.perf_counter() - start
        return self._pipelines[key]

    @abc.abstractmethod
    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        """The number of query rows in one work item of the split attention kernel."""

    @abc.abstractmethod
    def span_keys(self, pipeline: Pipeline) -> int:
        """How many consecutive keys one part of a split attention takes at a time."""

    def _workgroup_size(self, kernel: str, variant: Variant, simdgroup: int) -> int:
        """The size that the kernel should have, if the device allows it."""
        sizes = {
            "matvec": self.tuning.matvec_simdgroups * simdgroup,
            "matvec_batch": self.tuning.matvec_simdgroups * simdgroup,
            "attention": self.tuning.attention_threads,
            "rms_norm": simdgroup if variant.has_short_rows else self.tuning.max_norm_threads,
            "prepare_heads": simdgroup,
        }
        return sizes.get(kernel, _WORKGROUP_SIZE)

    @abc.abstractmethod
    def _create(self, kernel: str, variant: Variant) -> Pipeline | None: ...

    @abc.abstractmethod
    def _relevant_fields(self, variant: Variant) -> Variant:
        """Clears the fields that the back end ignores, so that they cause no extra compiles."""

    def _library(self, module: str, defines: str = "") -> Any:
        if (module, defines) not in self.libraries:
            self.libraries[module, defines] = self._native.compile(self._device, module, defines)
        return self.libraries[module, defines]


class MetalShaders(Shaders):
    """Compiles Metal source. Without 32-wide simdgroups, one thread does a simdgroup's work."""

    offset_type = "q"
    _LANES = 32

    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        return 1 if not pipeline.has_simdgroups else 2 if dim > 256 else 4

    def span_keys(self, pipeline: Pipeline) -> int:
        return self.tuning.attention_threads

    def _relevant_fields(self, variant: Variant) -> Variant:
        alignment = min(variant.alignment, 4)
        return variant._replace(alignment=alignment, loads_vec4=False, kv_type=0, is_split=False)

    def _create(self, kernel: str, variant: Variant) -> Pipeline | None:
        lanes, max_threads = self._LANES, 0
        if self._properties.has_simd_groups:
            handle, max_threads, width = self._compile(kernel, variant, lanes)
            if width != lanes:
                max_threads = 0
        if kernel.endswith("_tiled"):
            fits = max_threads >= _TILE_THREADS
            return Pipeline(handle, _TILE_THREADS, _TILE_THREADS) if fits else None
        if max_threads < lanes:
            lanes = 1
            handle, max_threads, _ = self._compile(kernel, variant, lanes)
        wanted = self._workgroup_size(kernel, variant, self._LANES)
        if kernel in _WORKGROUP_KERNELS:
            threads = min(wanted // self._LANES, max_threads // lanes) * lanes
            return Pipeline(handle, threads, threads, lanes > 1)
        threads = min(wanted, max_threads) // lanes * lanes
        return Pipeline(handle, threads, lanes if kernel in _COOPERATIVE_KERNELS else 1, lanes > 1)

    def _compile(self, kernel: str, variant: Variant, lanes: int) -> tuple[Any, int, int]:
        module, defines = "elementwise", dict[str, object](LANES=lanes)
        if variant.alignment:
            module, format = "products", BY_CODE[variant.format]
            defines |= {
                "FORMAT": format.name,
                "BLOCK_WEIGHTS": format.block_weights,
                "BLOCK_BYTES": format.block_bytes,
                "ALIGNMENT": variant.alignment,
                "MATVEC_ROWS": self.tuning.matvec_rows,
                "BATCH_ROWS": self.tuning.batch_rows,
                "TILE_VECTORS": self.tuning.tile_vectors,
                "TILE_OUTPUTS": self.tuning.tile_outputs,
                "HALF_TILES": int(variant.has_half_tiles),
            }
        elif variant.dim:
            module = "attention"
            defines |= {"DIM": variant.dim, "SPAN": self.tuning.attention_threads}
        lines = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        return self._native.pipeline(self._device, self._library(module, lines), kernel, [])


class VulkanShaders(Shaders):
    """Specializes the embedded SPIR-V. The kernels work with any subgroup size."""

    offset_type = "i"
    # The file and the VARIANT constant of each kernel that does not have a file of its own name.
    _SHARED_FILES: ClassVar = {
        "matvec_batch": ("matvec", 1),
        "matvec_tiled": ("tiled_product", 0),
        "vecmat_tiled": ("tiled_product", 1),
    }

    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        return 4

    def span_keys(self, pipeline: Pipeline) -> int:
        return pipeline.workgroup_size

    def _relevant_fields(self, variant: Variant) -> Variant:
        return variant._replace(has_half_tiles=False)

    def _create(self, kernel: str, variant: Variant) -> Pipeline | None:
        module, file_variant = self._SHARED_FILES.get(kernel, (kernel, 0))
        is_tiled = kernel.endswith("_tiled")
        is_shared = kernel in _COOPERATIVE_KERNELS + _WORKGROUP_KERNELS
        if is_shared and kernel != "sort_slots" and not self._properties.has_simd_groups:
            module += "_plain"  # its reductions use only shared memory
        # A workgroup that is exactly one subgroup can sum without a barrier.
        tuning, subgroup = self.tuning, min(max(self._properties.simd_width, 32), _TILE_THREADS)
        tile = (tuning.tile_vectors, tuning.tile_outputs) if variant.alignment else (32, 64)
        wanted = self._workgroup_size(kernel, variant, subgroup)
        if is_tiled:
            wanted = tile[0] * tile[1] // 16
        elif variant.dim > MAX_TILED_DIM:
            wanted = min(wanted, 64)  # so that 16 KiB of shared memory are enough
        format = BY_CODE[variant.format]
        constants = [  # in the order of their ids in common.glsl
            wanted,
            format.code,
            format.block_weights,
            format.block_bytes,
            variant.alignment,
            variant.loads_vec4,
            variant.dim or 32,
            variant.kv_type,
            file_variant,
            variant.is_split,
            tuning.batch_rows if kernel == "matvec_batch" else tuning.matvec_rows,
            *tile,
        ]
        handle, threads, _ = self._native.pipeline(
            self._device, self._library(module), "main", constants
        )
        if is_tiled and threads < wanted:
            return None
        return Pipeline(handle, threads, threads if is_shared or is_tiled else 1)

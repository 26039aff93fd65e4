"""Each back end's kernels, compiled on first use, and the shape of their workgroups."""

import abc
import time
from typing import Any, ClassVar, NamedTuple

from ..._core.formats import BY_CODE
from .facts import Facts, Unusable

# Of these kernels, a team of threads takes each item. A "_tiled" one has a workgroup for each, and
# the others a thread.
_TEAM_KERNELS = ("matvec", "matvec_batch", "attention", "rms_norm")
_GROUP_THREADS, _TILE_THREADS = 256, 128


class Variant(NamedTuple):
    """What a kernel is specialized for, in the order of the Vulkan shaders' constants."""

    format: int = 0
    alignment: int = 0  # of every block of weights; 0 if the kernel reads none
    is_wide: bool = False  # whether four activations, keys or values can be loaded at once
    dim: int = 0  # the head size, rounded up to a multiple of 32
    is_half: bool = False


PLAIN = Variant()


class Pipeline(NamedTuple):
    handle: Any
    group_threads: int
    item_threads: int


class Shaders(abc.ABC):
    offset_type: ClassVar[str]  # for `struct`
    most_tiled_dim: ClassVar[int]

    def __init__(self, native: Any, device: Any, facts: Facts) -> None:
        self._native, self._device, self._facts = native, device, facts
        self._pipelines: dict[tuple[str, Variant], Pipeline | None] = {}
        self.libraries: dict[tuple[str, str], Any] = {}
        self.compile_seconds = 0.0

    def pipeline(self, kernel: str, variant: Variant = PLAIN) -> Pipeline:
        found = self.if_possible(kernel, variant)
        assert found, "only a tiled kernel can be beyond a device"
        return found

    def if_possible(self, kernel: str, variant: Variant) -> Pipeline | None:
        key = kernel, self._essential(variant)
        if key not in self._pipelines:
            start = time.perf_counter()
            try:
                self._pipelines[key] = self._make(*key)
            except RuntimeError as error:
                remedy = "update the system, and report this message if it persists"
                raise Unusable(f"{kernel}: {error}", remedy) from None
            self.compile_seconds += time.perf_counter() - start
        return self._pipelines[key]

    @abc.abstractmethod
    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        """The queries that a team of the attention kernel takes."""

    @abc.abstractmethod
    def _make(self, kernel: str, variant: Variant) -> Pipeline | None: ...

    def _essential(self, variant: Variant) -> Variant:
        return variant

    def _library(self, module: str, defines: str = "") -> Any:
        if (module, defines) not in self.libraries:
            self.libraries[module, defines] = self._native.compile(self._device, module, defines)
        return self.libraries[module, defines]


class MetalShaders(Shaders):
    """Source, with macros. A team is a SIMD group, or one thread where that is not to be had."""

    offset_type, most_tiled_dim = "q", 128
    _LANES, _TEAMS_IN_GROUP = 32, 2

    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        return 1 if pipeline.item_threads == 1 else 2 if dim > 256 else 4

    def _essential(self, variant: Variant) -> Variant:
        return Variant(variant.format, min(variant.alignment, 4), dim=variant.dim)

    def _make(self, kernel: str, variant: Variant) -> Pipeline | None:
        lanes, most_threads = self._LANES, 0
        if self._facts.has_simd_groups:
            handle, most_threads, width = self._compile(kernel, variant, lanes)
            most_threads *= width == lanes
        if kernel.endswith("_tiled"):
            fits = most_threads >= _TILE_THREADS
            return Pipeline(handle, _TILE_THREADS, _TILE_THREADS) if fits else None
        if most_threads < lanes:
            handle, most_threads, _ = self._compile(kernel, variant, 1)
        elif kernel in _TEAM_KERNELS:
            return Pipeline(handle, min(self._TEAMS_IN_GROUP, most_threads // lanes) * lanes, lanes)
        return Pipeline(handle, min(_GROUP_THREADS, most_threads), 1)

    def _compile(self, kernel: str, variant: Variant, lanes: int) -> tuple[Any, int, int]:
        module, defines = "elementwise", dict[str, object](LANES=lanes)
        if variant.alignment:
            module = "products"
            defines |= {"FORMAT": BY_CODE[variant.format].name, "ALIGNMENT": variant.alignment}
        elif variant.dim:
            module, defines["DIM"] = "attention", variant.dim
        lines = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        return self._native.pipeline(self._device, self._library(module, lines), kernel, [])


class VulkanShaders(Shaders):
    """SPIR-V, with specialization constants. A team is a workgroup, of any subgroup size."""

    offset_type, most_tiled_dim = "i", 256
    _SHARED_FILES: ClassVar = {
        "matvec_batch": ("matvec", 1),
        "matvec_tiled": ("tiled_product", 0),
        "vecmat_tiled": ("tiled_product", 1),
    }

    def attention_rows(self, pipeline: Pipeline, dim: int) -> int:
        return 4

    def _make(self, kernel: str, variant: Variant) -> Pipeline:
        module, which = self._SHARED_FILES.get(kernel, (kernel, 0))
        is_team, is_tiled = kernel in _TEAM_KERNELS, kernel.endswith("_tiled")
        if is_team and not self._facts.has_simd_groups:
            module += "_plain"
        one_subgroup = min(max(self._facts.simd_width, 32), _TILE_THREADS)  # needs no barrier
        sizes = {"matvec": one_subgroup, "matvec_batch": one_subgroup, "attention": 64}
        wanted = _TILE_THREADS if is_tiled else sizes.get(kernel, _GROUP_THREADS)
        constants = [wanted, *variant._replace(dim=variant.dim or 32), which]
        handle, threads, _ = self._native.pipeline(
            self._device, self._library(module), "main", constants
        )
        return Pipeline(handle, threads, threads if is_team or is_tiled else 1)

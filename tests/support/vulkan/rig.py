"""Captures the validation layer's messages, and builds and configures the stand-in driver."""

import ctypes
import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHARED = [Path("/usr/share/vulkan"), Path("/usr/local/share/vulkan"), Path("/etc/vulkan")]
INTEGRATED, DISCRETE = 1, 2  # VkPhysicalDeviceType

DEFAULTS = {
    "device_type": DISCRETE,
    "api_minor": 2,
    "has_subgroups": True,
    "has_timestamps": True,
    "refuses_imports": False,
    "max_range": 128 << 20,  # of a storage buffer
    "max_allocation": 1 << 30,
    "max_groups": 37,  # workgroups along x; so few that the host must fold most grids into y
    "max_threads": 128,  # the least that Vulkan allows
    "memory_bytes": 1 << 40,  # a larger allocation fails
    "carve_out_bytes": 0,  # an integrated GPU's local memory; a larger allocation there fails
    "fails_pipelines": False,
    "loses_device": False,
}
COUNTERS = ["live_allocations", "allocations", "local_allocations", "imports"]
COUNTERS += ["recordings", "submissions", "dispatches", "copied_bytes", "repeated_state"]


def _find(pattern):
    return [path for folder in SHARED for path in sorted(folder.glob(pattern))]


def system_driver(name):
    return next(iter(_find(f"icd.d/{name}_icd*{platform.machine()}.json")), None)


@functools.cache
def lavapipe():
    """The path of lavapipe's manifest: the one in VK_ICD_FILENAMES, or else the system's."""
    named = [Path(name) for name in os.environ.get("VK_ICD_FILENAMES", "").split(":")]
    return next((path for path in named if "lvp" in path.name), system_driver("lvp"))


def missing(stand_in=False):
    """Why the tests cannot run here, or None."""
    if sys.platform != "linux":
        return "the Vulkan validation rig needs Linux"
    needs = {"the validation layer": _find("explicit_layer.d/VkLayer_khronos_validation.json")}
    if stand_in:
        needs |= {"lavapipe": lavapipe(), "Vulkan's headers": Path("/usr/include/vulkan").exists()}
    absent = ", ".join(name for name, found in needs.items() if not found)
    return f"the Vulkan tests need {absent}: see .ci/vulkan-tools.sh" if absent else None


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fastq4-vulkan-")


def cleanup():
    if _folder.cache_info().currsize:
        _folder().cleanup()


class Validation:
    """The validation layer. It logs to a pipe, since each new instance would truncate a file."""

    @functools.cached_property
    def environment(self):
        import fcntl  # not on Windows

        self._reader, writer = os.pipe()
        os.set_blocking(self._reader, False)
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
        settings = {
            "debug_action": "VK_DBG_LAYER_ACTION_LOG_MSG",
            "log_filename": f"/proc/{os.getpid()}/fd/{writer}",
            "report_flags": "error,warn,perf",
            "duplicate_message_limit": 5,
            "enables": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
            "disables": "VK_VALIDATION_FEATURE_DISABLE_SHADER_VALIDATION_CACHE_EXT",
        }
        path = Path(_folder().name, "vk_layer_settings.txt")
        path.write_text("".join(f"khronos_validation.{k} = {v}\n" for k, v in settings.items()))
        return {
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "VK_LAYER_SETTINGS_PATH": str(path),
            "NODEVICE_SELECT": "1",  # Mesa's layer would reorder the devices
        }

    def messages(self):
        """Returns the messages since the last call."""
        try:
            return os.read(self._reader, 1 << 20).decode(errors="replace")
        except BlockingIOError:
            return ""


class StandIn:
    """The driver in stand_in.c. Faults apply at once; set properties before its first use."""

    @functools.cached_property
    def manifest(self):
        library, manifest = (Path(_folder().name, f"stand_in.{kind}") for kind in ("so", "json"))
        flags = "-shared", "-fPIC", "-Wall", "-Werror", "-ldl"
        subprocess.run(["cc", HERE / "stand_in.c", "-o", library, *flags], check=True)
        self._library = ctypes.CDLL(str(library))
        real = json.loads(lavapipe().read_text())
        self._library.use_driver(real["ICD"]["library_path"].encode())
        real["ICD"]["library_path"] = str(library)
        manifest.write_text(json.dumps(real))
        return manifest

    def configure(self, **settings):
        for name, value in settings.items():
            ctypes.c_long.in_dll(self._library, name).value = value

    def counters(self):
        return {name: ctypes.c_long.in_dll(self._library, name).value for name in COUNTERS}


validation, stand_in = Validation(), StandIn()

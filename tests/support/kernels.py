"""Lists each GPU back end's kernels, from its shaders' source."""

import re

from support import ROOT

# These Vulkan shaders each hold two kernels, and a specialization constant selects one.
VULKAN_KERNELS = {
    "matvec": ["matvec", "matvec_batch"],
    "tiled_product": ["matvec_tiled", "vecmat_tiled"],
}


def gpu_kernels(backend):
    folder = ROOT / "csrc" / backend / "shaders"
    if backend == "metal":
        source = "\n".join(path.read_text() for path in folder.glob("*.metal"))
        kernels = re.findall(r"(?m)^kernel void (\w+)", source)
    else:
        kernels = [
            k for path in folder.glob("*.comp") for k in VULKAN_KERNELS.get(path.stem, [path.stem])
        ]
    return kernels

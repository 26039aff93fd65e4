"""Writes vulkan_core.h into a folder, with Khronos's own generator and registry."""

import sys
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

from vulkan_object.cgenerator import CGeneratorOptions, COutputGenerator
from vulkan_object.reg import Registry
from vulkan_object.vkconventions import VulkanConventions

options = CGeneratorOptions(
    conventions=VulkanConventions(),
    directory=sys.argv[1],
    filename="vulkan_core.h",
    apiname="vulkan",
    versions=r"VK_.*VERSION_1_[0-3]",
    emitversions=".*",
    addExtensions="^VK_EXT_external_memory_host$",
    emitExtensions=".*",
    protectFeature=False,
    protectProto="#ifndef",
    protectProtoStr="VK_NO_PROTOTYPES",
    apientryp="*",
)
registry = Registry(COutputGenerator(diagFile=None), options)
with resources.files("vulkan_object").joinpath("vk.xml").open("rb") as file:
    registry.loadElementTree(ElementTree.parse(file))
registry.apiGen()

# vulkan_core.h includes this for calling conventions, which only 32-bit systems need.
Path(sys.argv[1], "vk_platform.h").write_text("#include <stddef.h>\n#include <stdint.h>\n")

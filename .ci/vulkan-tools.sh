# Sourced after .ci/setup.sh: the tools that test the Vulkan back end without a GPU.

need /usr/include/vulkan libvulkan-dev
need /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json vulkan-validationlayers
need "/usr/share/vulkan/icd.d/radeon_icd.$(uname -m).json" mesa-vulkan-drivers
need glslangValidator glslang-tools
need spirv-opt spirv-tools

# It is several times as fast as Debian's.
conda "$work/lavapipe" mesa-lavapipe
VK_ICD_FILENAMES=$(echo "$work"/lavapipe/share/vulkan/icd.d/*.json)
export VK_ICD_FILENAMES MESA_SHADER_CACHE_DIR=$work/shaders

# cases_on_lavapipe SUBGROUP_SIZE
cases_on_lavapipe() {
  LP_NATIVE_VECTOR_WIDTH=$((32 * $1)) pytest -m vulkan -k "not discrete" tests/backends/gpu/test_gpu_cases.py
}

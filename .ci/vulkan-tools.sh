# Sourced after .ci/setup.sh. It installs the tools that test the Vulkan back end without a GPU.

need /usr/include/vulkan libvulkan-dev
need /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json vulkan-validationlayers
need "/usr/share/vulkan/icd.d/radeon_icd.$(uname -m).json" mesa-vulkan-drivers
need glslangValidator glslang-tools
need spirv-opt spirv-tools
install_needed

# conda-forge's lavapipe is several times as fast as Debian's.
conda "$work/lavapipe" mesa-lavapipe
VK_ICD_FILENAMES=$(echo "$work"/lavapipe/share/vulkan/icd.d/*.json)
export VK_ICD_FILENAMES MESA_SHADER_CACHE_DIR=$work/shaders

# with_subgroups_of SIZE COMMAND...: lavapipe's subgroup has a thread for each 32-bit SIMD lane.
with_subgroups_of() { LP_NATIVE_VECTOR_WIDTH=$((32 * $1)) "${@:2}"; }

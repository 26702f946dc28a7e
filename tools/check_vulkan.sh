#!/usr/bin/env bash
# Runs the Vulkan back end on lavapipe. It fails if a check does, or if the validation layers speak.
# Nearly all the time goes to compiling shaders, so `quick` takes a sample of the cases.
# Usage: check_vulkan.sh BUILD_FOLDER quick|full
set -euo pipefail
build=$(realpath "$1") tools=$(realpath "${VULKAN_TOOLS:-build/vulkan-tools}")
scratch=$build/vulkan/check

# conda-forge has its own copies of gloam's libraries, so its folder stays off the search path. The
# layer needs its C++ runtime, which must take the place of the one that a build with CUDA links.
mkdir -p "$scratch"
ln -sf "$tools"/lib/{libvulkan.so.1,libstdc++.so.6,libgcc_s.so.1} "$scratch"
sed "s|\"libVkLayer|\"$tools/lib/libVkLayer|" "$tools"/share/vulkan/explicit_layer.d/*validation.json >"$scratch/layer.json"
VK_DRIVER_FILES=$(echo "$tools"/share/vulkan/icd.d/lvp_icd*.json)
export VK_DRIVER_FILES LD_LIBRARY_PATH=$scratch XDG_CACHE_HOME=$scratch VK_LAYER_PATH=$scratch
export VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true VK_KHRONOS_VALIDATION_REPORT_FLAGS=error,warn
export GALLIVM_PERF=nopt # LLVM then compiles sooner.

# run SUBGROUP_SIZE COMMAND...
run() {
    echo "== subgroups of $1: ${*:2}"
    LP_NATIVE_VECTOR_WIDTH=$((32 * $1)) "${@:2}" 2>&1 | tee "$scratch/log"
    if grep -q '^Validation ' "$scratch/log"; then
        exit 1
    fi
}

validated() {
    run "$1" env VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation "${@:2}"
}

# The loader passes over a layer that it cannot find.
VK_LOADER_DEBUG=layer VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation "$build/gloam" info >"$scratch/log" 2>&1
grep 'Insert instance layer.*KHRONOS_validation' "$scratch/log"

check=("$build/gloam" check --backend vulkan --small)
if [ "$2" = quick ]; then
    validated 8 "$build/tests/vulkan/test_vulkan" '*' 'real_shapes*'
    run 16 "${check[@]}" --op project --case "matrix=Q6_K:256>37"
    validated 16 "${check[@]}" --op grouped --case "decode rows=3 nan-input"
    run 16 "${check[@]}" --op attend --case "decode rows=2 cache=Q8_0:96 outliers"
    echo "vulkan passed"
    exit
fi
validated 8 "$build/tests/vulkan/test_vulkan"
for size in 8 16; do
    validated $size "${check[@]}"
done
for name in goldens speculation batches grouped hybrid vision; do
    run 8 "$build/tests/test_$name" '*vulkan*'
done
echo "vulkan passed"

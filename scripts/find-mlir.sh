#!/usr/bin/env bash
# Prints the prefix of an installation of LLVM and MLIR 22, after installing Debian's if there is none.
set -euo pipefail

packages=(libmlir-22-dev mlir-22-tools llvm-22-dev libclang-22-dev libclang-common-22-dev lld-22 liblld-22-dev
    libpolly-22-dev libxml2-dev libz3-dev libzstd-dev zlib1g-dev g++)

# Prints the first thing that the prefix lacks.
lacks() {
    [[ $("$1/bin/llvm-config" --version 2>/dev/null) == 22.* ]] || { echo "llvm-config of version 22"; return; }
    for file in bin/mlir-tblgen bin/ld.lld include/mlir-c/IR.h lib/libMLIRCAPIIR.a lib/liblldELF.a lib/libclang.so; do
        [[ -e $1/$file ]] || { echo "$file"; return; }
    done
    for library in $("$1/bin/llvm-config" --link-static --libnames 2>/dev/null || echo libPolly.a); do
        [[ -e $1/lib/$library ]] || { echo "lib/$library"; return; }
    done
}

fail() {
    echo "error: $*" >&2
    exit 1
}

if [[ -n ${MLIR_SYS_220_PREFIX:-} ]]; then
    missing=$(lacks "$MLIR_SYS_220_PREFIX")
    [[ -z $missing ]] || fail "MLIR_SYS_220_PREFIX is $MLIR_SYS_220_PREFIX, which has no $missing"
    echo "$MLIR_SYS_220_PREFIX"
    exit
fi
for prefix in /usr/lib/llvm-22 $(llvm-config-22 --prefix 2>/dev/null) $(llvm-config --prefix 2>/dev/null); do
    [[ -n $(lacks "$prefix") ]] || { echo "$prefix"; exit; }
done

advice="Install LLVM, MLIR, LLD and libclang 22 with their static libraries, and set MLIR_SYS_220_PREFIX to their prefix."
command -v apt-get >/dev/null || fail "MLIR 22 was not found, and there is no apt-get. $advice"
as_root=()
[[ $(id -u) == 0 ]] || as_root=(sudo)
echo "MLIR 22 was not found. Installing with ${as_root[*]:+sudo }apt-get (about 240 MB): ${packages[*]}" >&2
"${as_root[@]}" apt-get update -qq >&2 || echo "warning: not every package list could be updated" >&2
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}" >&2 ||
    fail "apt-get could not install MLIR 22. $advice"
missing=$(lacks /usr/lib/llvm-22)
[[ -z $missing ]] || fail "/usr/lib/llvm-22 still has no $missing. $advice"
echo /usr/lib/llvm-22

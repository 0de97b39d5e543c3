#!/usr/bin/env bash
# Installs the last commit with Cargo in each of three ways, outside the checkout, and runs a program with it.
# Arguments pick among: git packages dependent. The builds are unoptimised, since no speed is measured.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PATH=$("$root/scripts/find-mlir.sh")/bin:$PATH
export SATEEN_CACHE_DIR=$work/cache
url=file://$work/sateen
git clone --quiet "$root" "$work/sateen"
cd "$work"

# Cargo, with one folder for what the builds share.
build() {
    CARGO_TARGET_DIR=$work/target CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 cargo --quiet "$@"
}

run_commands() {
    "$1/bin/sateen" selftest --device cpu --only sizes/softmax
    "$1/bin/sateen-opt" sateen/benchmarks/programs/relu.mlir --sateen-pipeline-gfx942 | grep -c llvm.func
}

check_git() {
    build install --debug --locked --git "$url" sateen-cli --root from-git
    run_commands from-git
}

check_packages() {
    (cd sateen && build package --workspace --no-verify)
    mkdir -p crates/.cargo
    # The unpacked crates stand in for the registry's.
    echo "[patch.crates-io]" >crates/.cargo/config.toml
    for crate in target/package/*.crate; do
        folder=$(basename "$crate" .crate)
        tar -xzf "$crate" -C crates
        echo "${folder%-*} = { path = \"$folder\" }" >>crates/.cargo/config.toml
    done
    (cd crates && build install --debug --config .cargo/config.toml --path sateen-cli-* --root ../from-packages)
    run_commands from-packages
}

check_dependent() {
    build new --vcs none dependent
    sed -n '/^```rust$/,/^```$/{/^```/!p}' sateen/README.md >dependent/src/main.rs
    (cd dependent && build add sateen --git "$url" && build run)
}

(($#)) || set -- git packages dependent
for way; do
    "check_$way"
    echo "$way: installed, and ran a program"
done

//! The instruction sets that code for a CPU target may use, and those that this processor has.
//!
//! Bundles store these names, so they never change. The architecture counts as a feature, and a name that is not known
//! here is one that the processor lacks.

const X86_64_V3: &[&str] = &[
    "x86_64",
    "sse3",
    "ssse3",
    "sse4.1",
    "sse4.2",
    "popcnt",
    "cmpxchg16b",
    "avx",
    "avx2",
    "bmi1",
    "bmi2",
    "f16c",
    "fma",
    "lzcnt",
    "movbe",
];
const AVX512: &[&str] = &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"];

/// What code for `target` may use, or `None` if that is not a CPU.
pub(crate) fn needed_by(target: &str) -> Option<Vec<&'static str>> {
    match target {
        "host" => Some(present()),
        "x86-64-v3" => Some(X86_64_V3.to_vec()),
        "x86-64-v4" => Some([X86_64_V3, AVX512].concat()),
        "aarch64" => Some(vec!["aarch64", "neon"]),
        _ => None,
    }
}

/// What this processor and system support, of all that a compiler may use unasked.
pub(crate) fn present() -> Vec<&'static str> {
    let mut present = vec![std::env::consts::ARCH];
    macro_rules! detect {
        ($detector:ident: $($feature:tt)*) => {$(
            if std::arch::$detector!($feature) {
                present.push($feature);
            }
        )*};
    }
    #[cfg(target_arch = "x86_64")]
    {
        detect! { is_x86_feature_detected:
            "sse3" "ssse3" "sse4.1" "sse4.2" "sse4a" "popcnt" "cmpxchg16b" "avx" "avx2" "bmi1" "bmi2" "f16c" "fma"
            "lzcnt" "movbe" "adx" "tbm" "gfni" "avxvnni" "avxvnniint8" "avxvnniint16" "avxifma" "avxneconvert"
            "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512ifma" "avx512vbmi" "avx512vbmi2"
            "avx512vnni" "avx512bitalg" "avx512vpopcntdq" "avx512bf16" "avx512fp16"
        }
        present.extend(newest_x86());
    }
    #[cfg(target_arch = "aarch64")]
    detect! { is_aarch64_feature_detected:
        "neon" "fp16" "fhm" "bf16" "dotprod" "i8mm" "rdm" "fcma" "frintts" "lse" "rcpc" "rcpc2" "sha3" "sve" "sve2"
    }
    present
}

/// The features that the standard library cannot detect.
#[cfg(target_arch = "x86_64")]
fn newest_x86() -> impl Iterator<Item = &'static str> {
    use std::arch::x86_64::__cpuid_count as cpuid;
    let leaves = cpuid(0, 0).eax;
    let extended = if leaves >= 7 && cpuid(7, 0).eax >= 1 { cpuid(7, 1).edx } else { 0 };
    let avx10 = if extended >> 19 & 1 == 1 && leaves >= 0x24 { cpuid(0x24, 0).ebx & 0xff } else { 0 };
    [(avx10 >= 2).then_some("avx10.2"), (extended >> 21 & 1 == 1).then_some("apxf")].into_iter().flatten()
}

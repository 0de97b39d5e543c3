//! Runs kernels with IEEE rounding and subnormals, whatever another library has set on the thread.
//!
//! Flushing subnormals is a setting of one thread, so without this a result would depend on which thread made it.

use std::arch::asm;

/// Keeps the thread in the default mode, and puts the earlier one back when dropped.
pub(super) struct Ieee(Option<u64>);

impl Ieee {
    #[inline]
    pub fn enter() -> Self {
        let earlier = read();
        Self((earlier & CONTROLS != DEFAULT).then(|| {
            write(earlier & !CONTROLS | DEFAULT);
            earlier
        }))
    }
}

impl Drop for Ieee {
    #[inline]
    fn drop(&mut self) {
        self.0.into_iter().for_each(write);
    }
}

cfg_select! {
    target_arch = "x86_64" => {
        /// All of MXCSR but the flags that record exceptions.
        const CONTROLS: u64 = 0xffc0;
        const DEFAULT: u64 = 0x1f80;

        fn read() -> u64 {
            let mut mode = 0u32;
            // SAFETY: it stores four bytes.
            unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
            mode.into()
        }

        fn write(mode: u64) {
            // SAFETY: the mode is the default, or the one that the thread had.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
        }
    }
    target_arch = "aarch64" => {
        const CONTROLS: u64 = u64::MAX;
        const DEFAULT: u64 = 0;

        fn read() -> u64 {
            let mode;
            // SAFETY: any code may read this register.
            unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
            mode
        }

        fn write(mode: u64) {
            // SAFETY: the mode is the default, or the one that the thread had.
            unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
        }
    }
}

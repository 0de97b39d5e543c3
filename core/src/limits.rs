//! Limits that hold however a program is written.

/// The most values in a program: arguments, ops and sizes.
const MAX_VALUES: usize = 1_000_000;

/// The fewest input and output channels of a convolution that a CPU may compute by Winograd's method.
pub const WINOGRAD_CHANNELS: i64 = 16;

/// Checks the limit on a program's values, however it is written.
pub fn check_values(count: usize) -> Result<(), String> {
    if count > MAX_VALUES {
        Err(format!("the program has more than {MAX_VALUES} values, which is the limit"))
    } else {
        Ok(())
    }
}

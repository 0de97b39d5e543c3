//! The modelled time that a kernel sees when it reads a clock.
//!
//! A wave's time is the sum of a fixed cost for each of its instructions, and a barrier holds it until the last wave
//! arrives. A block has a unit to itself, the one that is free first, and a launch starts when the one before has ended.
//! The model keeps events in a plausible order. It predicts no real GPU.

use crate::block::Block;
use crate::counters::{Class, Counters};

fn cost_ns(class: Class) -> u64 {
    match class {
        Class::Scalar | Class::Control => 1,
        Class::Integer | Class::Float => 2,
        Class::Special | Class::Shuffle => 8,
        Class::Shared | Class::Matrix => 16,
        Class::Global => 100,
    }
}

fn spent_ns(counters: &Counters) -> u64 {
    Class::ALL.iter().map(|&(class, _)| cost_ns(class) * counters.instructions_of(class)).sum()
}

impl Block<'_> {
    /// The running wave's time. It follows from the counters, so keeping it costs an instruction nothing.
    pub fn now_ns(&self) -> u64 {
        self.clock_offset.wrapping_add(spent_ns(&self.counters))
    }

    /// Sets the time, for the wave that runs next.
    pub fn set_clock(&mut self, ns: u64) {
        self.clock_offset = ns.wrapping_sub(spent_ns(&self.counters));
    }
}

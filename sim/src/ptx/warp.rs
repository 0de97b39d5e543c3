//! Runs a warp. Lanes that branch apart form paths; the path that is earliest in the text runs, and
//! paths that meet merge. A path waits at a warp-wide instruction until the lanes it names arrive.

use crate::block::Block;
use crate::counters::Class;
use crate::fault::{FaultKind, Outcome, trap};
use crate::grid::{self, Position, Stop};
use crate::lanes::{Layout, Reg, Regs, each, first};
use crate::step::Step;

pub(super) enum Flow {
    Next,
    Branch(usize),
    Exit,
    Barrier,
    /// Runs once all lanes of the member mask in this register have arrived.
    Collective(Reg),
}

pub(super) struct Instruction {
    /// A predicate, and the bits to flip in its mask.
    pub guard: Option<(Reg, u64)>,
    pub steps: Box<[Step<32, Warp>]>,
    pub flow: Flow,
    pub class: Class,
}

/// Computes a special register such as `%tid.x` for one lane.
pub(super) type Special = Box<dyn Fn(&Position, usize) -> u32 + Send + Sync>;

pub(crate) struct Program {
    /// The last is an exit.
    pub(super) instructions: Vec<Instruction>,
    pub(super) texts: Vec<String>,
    pub(super) layout: Layout,
    pub(super) specials: Vec<(Reg, Special)>,
}

#[derive(Clone, Copy)]
struct Path {
    pc: usize,
    mask: u64,
    waiting: bool,
}

pub(crate) struct Warp {
    pub(super) regs: Regs<32>,
    /// The lanes that hold a thread, and those of them that have not exited.
    threads: u64,
    pub(super) live: u64,
    /// The paths that are not running, at distinct instructions.
    paths: Vec<Path>,
    pc: usize,
}

impl Default for Warp {
    fn default() -> Self {
        Self { regs: Regs::empty(), threads: 0, live: 0, paths: Vec::new(), pc: 0 }
    }
}

impl AsMut<Regs<32>> for Warp {
    fn as_mut(&mut self) -> &mut Regs<32> {
        &mut self.regs
    }
}

impl Warp {
    fn park(&mut self, pc: usize, mask: u64, waiting: bool) {
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            _ if mask == 0 => {}
            Some(path) => *path = Path { pc, mask: path.mask | mask, waiting },
            None => self.paths.push(Path { pc, mask, waiting }),
        }
    }

    fn take_earliest(&mut self) -> Option<Path> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| !path.waiting);
        let (index, _) = ready.min_by_key(|(_, path)| path.pc)?;
        Some(self.paths.swap_remove(index))
    }
}

impl Program {
    /// Runs the lanes of `mask` until they split, wait, exit or meet another path. Returns whether the
    /// whole warp is at a barrier.
    fn follow(&self, warp: &mut Warp, block: &mut Block, mask: u64) -> Outcome<bool> {
        loop {
            let (pc, instruction) = (warp.pc, &self.instructions[warp.pc]);
            let active = instruction.guard.map_or(mask, |(reg, flip)| mask & (warp.regs.pack(reg) ^ flip));
            let needed = match instruction.flow {
                Flow::Barrier if active != 0 => warp.threads,
                Flow::Collective(members) => {
                    let members = |lane: usize| u64::from(warp.regs.rows[members][lane]);
                    if let Some(lane) = each(active).find(|&lane| members(lane) >> lane & 1 == 0) {
                        return trap(FaultKind::Divergence, lane, "the lane is not in its own member mask");
                    }
                    each(active).fold(0, |all, lane| all | members(lane)) & warp.live
                }
                _ => 0,
            };
            if needed & !active != 0 {
                warp.park(pc, active, true);
                warp.park(pc + 1, mask & !active, false);
                return Ok(false);
            }
            block.charge(instruction.class)?;
            warp.regs.mask = active;
            if active != 0 {
                instruction.steps.iter().try_for_each(|step| step.run(warp, block))?;
            }
            warp.pc = match instruction.flow {
                Flow::Branch(target) if active == mask => target,
                Flow::Branch(_) | Flow::Exit | Flow::Barrier if active != 0 => {
                    warp.park(pc + 1, mask & !active, false);
                    match instruction.flow {
                        Flow::Branch(target) => warp.park(target, active, false),
                        Flow::Barrier => warp.park(pc + 1, active, false),
                        _ => {
                            warp.live &= !active;
                            warp.paths.iter_mut().for_each(|path| path.waiting = false);
                        }
                    }
                    return Ok(matches!(instruction.flow, Flow::Barrier));
                }
                _ => pc + 1,
            };
            if warp.paths.iter().any(|path| path.pc == warp.pc || (path.pc < warp.pc && !path.waiting)) {
                warp.park(warp.pc, mask, false);
                return Ok(false);
            }
        }
    }
}

impl grid::Program for Program {
    const LANES: u32 = 32;
    type Wave = Warp;

    fn start(&self, warp: &mut Warp, position: &Position) {
        warp.regs.reset(&self.layout);
        for (reg, special) in &self.specials {
            warp.regs.rows[*reg] = std::array::from_fn(|lane| special(position, lane));
        }
        (warp.threads, warp.live) = (position.mask, position.mask);
        warp.paths.clear();
        warp.park(0, position.mask, false);
    }

    fn resume(&self, warp: &mut Warp, block: &mut Block) -> Outcome<Stop> {
        while let Some(path) = warp.take_earliest() {
            warp.pc = path.pc;
            if self.follow(warp, block, path.mask)? {
                return Ok(Stop::Barrier);
            }
        }
        let Some(&Path { pc, mask, .. }) = warp.paths.first() else { return Ok(Stop::Exit) };
        warp.pc = pc;
        trap(FaultKind::Divergence, first(warp.threads & !mask), format!("only lanes {mask:#010x} reach it"))
    }

    fn current(&self, warp: &Warp) -> &str {
        &self.texts[warp.pc]
    }
}

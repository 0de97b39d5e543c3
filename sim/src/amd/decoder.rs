//! Turns one kernel's code into instructions: operands, modifiers and control flow.

use super::dispatch::Descriptor;
use super::ffi::Disassembler;
use super::lines::LineTable;
use super::syntax::{self, Modifier, Operand, Place};
use super::waits::{Issue, Limits, Queue, RegisterSet};
use super::wave::{EXEC, Flow, Instruction, Listing, SCALARS, Scalar, VCC, Wave};
use super::{Alu, clock, crosslane, matrix, memory, scalar, vector};
use crate::arch::Arch;
use crate::counters::Class;
use crate::fault::{Decoded, FaultKind, trap};
use crate::float::{Format, Rounding};
use crate::lanes::{Reg, Type, first};
use crate::step::Emitter;

pub(super) struct Decoder<'a> {
    descriptor: &'a Descriptor,
    /// The address of the image.
    base: u64,
    addresses: Vec<u64>,
    pub emit: Emitter<64, Wave>,
    pub seed: u64,
    // The rest describes the instruction being decoded.
    /// The low half of its first word, where several instructions keep a number that prints symbolically.
    pub immediate: u16,
    pub next_address: u64,
    pub operands: Vec<Operand>,
    modifiers: Vec<Modifier>,
    uses: RegisterSet,
    issue: Option<Box<Issue>>,
}

impl<'a> Decoder<'a> {
    pub fn new(descriptor: &'a Descriptor, base: u64, seed: u64) -> Self {
        let mut emit = Emitter::new();
        emit.layout.allocate(descriptor.registers);
        Self {
            descriptor,
            base,
            addresses: Vec::new(),
            emit,
            seed,
            immediate: 0,
            next_address: 0,
            operands: Vec::new(),
            modifiers: Vec::new(),
            uses: RegisterSet::default(),
            issue: None,
        }
    }

    /// An error is the instruction, and what is wrong with it.
    pub fn listing(mut self, arch: &Arch, code: &[u8], table: &LineTable) -> Result<Listing, (String, String)> {
        let whole = |reason: &str| ("the kernel".to_string(), reason.to_string());
        let mut disassembler = Disassembler::new(arch.name).ok_or_else(|| whole("LLVM has no disassembler for it"))?;
        let (entry, mut offset, mut lines) = (self.descriptor.entry, 0, Vec::new());
        let place = |text: &str, offset: usize| {
            let address = entry + offset as u64;
            let origin = table.origin(address).map(|origin| format!(", from {origin}")).unwrap_or_default();
            format!("{text} // {address:#x}{origin}")
        };
        while offset < code.len() {
            let invalid = || {
                (
                    place(&format!("{:02x?}", &code[offset..code.len().min(offset + 4)]), offset),
                    "not an instruction".into(),
                )
            };
            let (text, length) = disassembler.instruction(&code[offset..]).ok_or_else(invalid)?;
            self.addresses.push(self.base + entry + offset as u64);
            lines.push((text, offset));
            offset += length;
        }
        self.addresses.push(self.base + entry + offset as u64);
        let (mut instructions, mut texts) = (Vec::new(), Vec::new());
        for (index, (text, offset)) in lines.into_iter().enumerate() {
            self.immediate = u16::from_le_bytes([code[offset], code[offset + 1]]);
            self.next_address = self.addresses[index + 1];
            let (flow, class) = self.instruction(&text).map_err(|reason| (place(&text, offset), reason))?;
            instructions.push(self.finish(flow, class));
            texts.push(place(&text, offset));
        }
        self.emit.effect(|_, _| trap(FaultKind::Trap, 0, "the wave ran off the end of its code"));
        instructions.push(self.finish(Flow::End, Class::Control));
        texts.push(place("the end", code.len()));
        let start = self.addresses.binary_search(&(self.base + self.descriptor.start()));
        let start = start.map_err(|_| whole("it has no instruction at its entry"))?;
        Ok(Listing { instructions, texts, addresses: self.addresses, start, layout: self.emit.layout })
    }

    fn finish(&mut self, flow: Flow, class: Class) -> Instruction {
        Instruction {
            steps: self.emit.finish(),
            flow,
            class,
            uses: std::mem::take(&mut self.uses),
            issue: self.issue.take(),
        }
    }

    fn instruction(&mut self, text: &str) -> Decoded<(Flow, Class)> {
        let (mnemonic, rest) = text.split_once(' ').unwrap_or((text, ""));
        if let Some(flow) = self.control(mnemonic)? {
            return Ok((flow, Class::Control));
        }
        if mnemonic == "s_getreg_b32" {
            return Ok((Flow::Next, clock::hardware_register(self, rest)?));
        }
        (self.operands, self.modifiers) = syntax::parse(rest)?;
        let class = match mnemonic.split_once('_').ok_or("unknown instruction")? {
            ("s", "setpc_b64") => {
                return Ok((Flow::Jump(self.scalar(self.operand(0)?, Type::Unsigned(64))?), Class::Control));
            }
            ("s", "memrealtime") => clock::real_time(self)?,
            ("s", name) if name.starts_with("load_") => memory::scalar_load(self)?,
            ("s", name) => scalar::decode(self, name)?,
            ("v", name) if let Some(name) = name.strip_prefix("mfma_f32_") => matrix::multiply(self, name)?,
            ("ds", "read_b64_tr_b16") => matrix::read_transposed(self)?,
            ("v" | "ds", name) if crosslane::decode(self, name)? => Class::Shuffle,
            ("v", name) => vector::decode(self, name)?,
            ("ds", name) => memory::shared(self, name)?,
            (segment @ ("global" | "flat" | "scratch" | "buffer"), name) => memory::vector(self, segment, name)?,
            _ => return Err("unknown instruction".into()),
        };
        match self.modifiers.first() {
            Some((name, _)) => Err(format!("unknown modifier {name}")),
            None => Ok((Flow::Next, class)),
        }
    }

    fn control(&mut self, mnemonic: &str) -> Decoded<Option<Flow>> {
        let condition: fn(&Wave) -> bool = match mnemonic {
            "s_endpgm" => return Ok(Some(Flow::End)),
            "s_barrier" => return Ok(Some(Flow::Barrier)),
            "s_waitcnt" => return Ok(Some(Flow::Wait(Limits::decode(self.immediate.into())))),
            // These affect only scheduling and caches, and neither is modelled.
            "s_nop" | "s_sleep" | "s_setprio" | "buffer_wbl2" | "buffer_inv" => return Ok(Some(Flow::Next)),
            "s_trap" => {
                self.emit.effect(|wave, _| trap(FaultKind::Trap, first(wave.regs.mask), "it was executed"));
                return Ok(Some(Flow::Next));
            }
            "s_branch" => |_| true,
            "s_cbranch_scc0" => |wave| !wave.scc,
            "s_cbranch_scc1" => |wave| wave.scc,
            "s_cbranch_vccz" => |wave| wave.get(VCC) == 0,
            "s_cbranch_vccnz" => |wave| wave.get(VCC) != 0,
            "s_cbranch_execz" => |wave| wave.get(EXEC) == 0,
            "s_cbranch_execnz" => |wave| wave.get(EXEC) != 0,
            _ => return Ok(None),
        };
        let target = self.next_address.wrapping_add_signed(4 * i64::from(self.immediate as i16));
        let target = self.addresses.binary_search(&target).map_err(|_| "it branches to no instruction")?;
        Ok(Some(Flow::Branch(condition, target)))
    }

    /// Consumes a modifier, giving its value.
    pub fn take(&mut self, name: &str) -> Option<String> {
        let index = self.modifiers.iter().position(|(found, _)| found == name)?;
        Some(self.modifiers.remove(index).1)
    }

    /// Consumes a numeric modifier, which is 0 where it is left out.
    pub fn number(&mut self, name: &str) -> Decoded<i64> {
        self.take(name).map_or(Some(0), |value| syntax::number(&value)).ok_or_else(|| format!("{name} is not a number"))
    }

    /// Consumes a modifier with a flag for each operand, as in `op_sel:[0,1,0]`.
    pub fn flags(&mut self, name: &str, default: bool) -> [bool; 4] {
        let list = self.take(name).unwrap_or_default();
        let mut flags = list.chars().filter(char::is_ascii_digit).map(|digit| digit == '1');
        std::array::from_fn(|_| flags.next().unwrap_or(default))
    }

    pub fn operand(&self, index: usize) -> Decoded<Operand> {
        self.operands.get(index).copied().ok_or_else(|| "too few operands".into())
    }

    pub fn expect<const COUNT: usize>(&self) -> Decoded<[Operand; COUNT]> {
        self.operands[..].try_into().map_err(|_| format!("expected {COUNT} operands"))
    }

    /// The rows of a vector operand, which must lie within what the descriptor reserves.
    fn rows(&self, operand: Operand, words: usize) -> Decoded<Reg> {
        let Descriptor { registers, first_accumulator, .. } = *self.descriptor;
        let (row, count, limit) = match operand.place {
            Place::Vector(first, count) => (first, count, first_accumulator.min(registers)),
            Place::Accumulator(first, count) => (first_accumulator + first, count, registers),
            _ => return Err("expected a vector register".into()),
        };
        match (count == words, row + count <= limit) {
            (true, true) => Ok(row),
            (false, _) => Err(format!("expected {words} registers, found {count}")),
            (_, false) => Err("the kernel descriptor does not reserve this register".into()),
        }
    }

    /// Vector registers that the instruction reads or writes at once.
    pub fn vector(&mut self, operand: Operand, words: usize) -> Decoded<Reg> {
        let row = self.rows(operand, words)?;
        self.uses.insert(SCALARS + row, words);
        Ok(row)
    }

    /// Scalar registers that the instruction reads or writes at once.
    pub fn scalars(&mut self, operand: Operand, words: usize) -> Decoded<usize> {
        match operand.place {
            Place::Scalar(first, count) if count == words && first + count <= SCALARS => {
                self.uses.insert(first, count);
                Ok(first)
            }
            _ => Err(format!("expected {words} scalar registers")),
        }
    }

    /// Makes the instruction asynchronous.
    pub fn issue(&mut self, queues: &'static [Queue], writes_shared: bool) {
        self.issue = Some(Box::new(Issue { queues, targets: RegisterSet::default(), writes_shared }));
    }

    /// Registers that an asynchronous instruction loads.
    pub fn loaded(&mut self, operand: Operand, words: usize) -> Decoded<usize> {
        let (first, file) = match operand.place {
            Place::Scalar(first, count) if count == words && first + count <= SCALARS => (first, 0),
            _ => (self.rows(operand, words)?, SCALARS),
        };
        self.issue.iter_mut().for_each(|issue| issue.targets.insert(file + first, words));
        Ok(first)
    }

    /// A scalar register or a constant. A boolean is a mask of lanes.
    pub fn scalar(&mut self, operand: Operand, ty: Type) -> Decoded<Scalar> {
        let wide = ty.words() == 2 || ty == Type::Bool;
        Ok(Scalar::Constant(match (operand.place, ty) {
            (Place::Integer(value), _) if wide => value as u64,
            (Place::Integer(value), _) => (value as u32).into(),
            (Place::Float(value), Type::Float(format)) => format.encode(value, Rounding::Nearest),
            (Place::Float(value), _) if wide => value.to_bits(),
            (Place::Float(value), _) => (value as f32).to_bits().into(),
            (Place::Literal(bits), Type::Float(Format::F64)) if bits >> 32 == 0 => bits << 32,
            (Place::Literal(bits), Type::Signed(64)) => bits as i32 as u64,
            (Place::Literal(bits), _) => bits,
            _ if wide => return self.scalars(operand, 2).map(Scalar::Pair),
            _ => return self.scalars(operand, 1).map(Scalar::Word),
        }))
    }

    /// Any operand as rows, without its modifiers.
    pub fn source(&mut self, operand: Operand, ty: Type) -> Decoded<Reg> {
        if let Place::Vector(..) | Place::Accumulator(..) = operand.place {
            return self.vector(operand, ty.words());
        }
        let scalar = self.scalar(operand, ty)?;
        if let (Scalar::Constant(bits), false) = (scalar, ty == Type::Bool) {
            return Ok(self.emit.layout.constant(bits));
        }
        let row = self.emit.layout.temporary();
        self.emit.effect(move |wave, _| {
            let value = wave.get(scalar);
            let rows = &mut wave.regs.rows[row..row + 2];
            if ty == Type::Bool {
                for (half, bits) in rows[0].chunks_exact_mut(32).zip([value as u32, (value >> 32) as u32]) {
                    half.iter_mut().enumerate().for_each(|(lane, flag)| *flag = u32::from(bits & 1 << lane != 0));
                }
            } else {
                rows[0] = [value as u32; 64];
                if ty.words() == 2 {
                    rows[1] = [(value >> 32) as u32; 64];
                }
            }
            Ok(())
        });
        Ok(row)
    }

    /// Applies an operand's `|x|` and `-x`, which only touch the sign bit.
    pub fn signed(&mut self, row: Reg, operand: Operand, ty: Type) -> Reg {
        let sign = 1u64 << (ty.bits() - 1);
        let (keep, flip) = (if operand.absolute { !sign } else { !0 }, if operand.negate { sign } else { 0 });
        match ty.words() {
            _ if !operand.absolute && !operand.negate => row,
            2 => self.emit.compute(&Alu::unary(move |a: u64| a & keep ^ flip), &[row]),
            _ => self.emit.compute(&Alu::unary(move |a: u32| a & keep as u32 ^ flip as u32), &[row]),
        }
    }

    /// Writes a row of booleans as a mask, in which inactive lanes are clear.
    pub fn write_mask(&mut self, target: Scalar, row: Reg) {
        self.emit.effect(move |wave, _| {
            wave.set(target, wave.regs.pack(row) & wave.regs.mask);
            Ok(())
        });
    }
}

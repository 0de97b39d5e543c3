//! The layouts in which a dot's tiles meet the target's matrix instructions.
//!
//! A product's layout is an instruction's fragment, repeated over registers and subgroups. Each factor's follows from
//! it. Only the order of the depth is free, since a sum may take its terms in any order that both factors share. That
//! freedom lets a lane read 16 bytes for several instructions, and lets one product be the next one's left factor
//! without moving.

use sateen_dialects::ir::{Op, Scalar};
use sateen_dialects::tile::{self, Window};

use super::layout::Layout;
use super::linear::units;
use super::{Threads, axis_of};
use crate::schedule::Schedule;
use crate::target::{Bit, Fragment, MatrixInstruction, MatrixLoad, Target};

/// On a module: the factors of an `f32` dot may be cut to TF32.
pub const TF32: &str = "sateen.tf32";

const FEW_SUMS: usize = 16;

/// The instructions for factors of type `factors` in a kernel that holds `op`, best first.
pub fn instructions_for(
    op: Op,
    factors: Scalar,
    target: &Target,
) -> impl Iterator<Item = &'static MatrixInstruction> + Clone + use<> {
    let allows_tf32 = op.ancestors().any(|module| module.attr(TF32).is_some());
    target.matrix_instructions.iter().filter(move |row| row.factors == factors && (allows_tf32 || !row.is_tf32))
}

/// The instructions that could compute a dot, best first.
pub fn instructions(dot: Op, target: &Target) -> impl Iterator<Item = &'static MatrixInstruction> + Clone + use<> {
    let ([rows, columns], [_, depth]) = (tile::shape(dot.result()), tile::shape(dot.operand(0)));
    let adds_f32 = dot.result().scalar() == Scalar::F32;
    instructions_for(dot, dot.operand(0).scalar(), target)
        .filter(move |row| row.subgroups() == 1 || suits_group(dot, row))
        .filter(move |row| adds_f32 && row.shape().into_iter().zip([rows, columns, depth]).all(|(own, all)| own <= all))
}

/// Whether a dot's kernel has the subgroups for an instruction that takes several, and its schedule prefers no other.
fn suits_group(dot: Op, row: &MatrixInstruction) -> bool {
    let Some((function, Ok(schedule))) = dot.ancestors().find(|op| op.is("func.func")).map(|op| (op, Schedule::of(op)))
    else {
        return false;
    };
    // Only 16-bit factors can be read across the depth. All dots decide together, so that their layouts match.
    let runs_along_depth = |dot: Op, side: usize| {
        dot.operand(side).op().is_some_and(|read| match read.name() {
            "tile.load" => Window::of(read).strides[1 - side].as_int() == Some(1),
            name => name == "tile.fetch" && axis_of(read) == 1 - side,
        })
    };
    let mut dots = function.descendants().into_iter().filter(|op| op.is("tile.dot"));
    schedule.subgroups >= row.subgroups()
        && schedule.matrix.is_none_or(|rows| rows == row.shape()[0])
        && (row.factors.bytes() == 2 || dots.all(|dot| (0..2).all(|side| runs_along_depth(dot, side))))
}

/// A fragment whose bits stand for these positions, for each axis, in a tile of `shape`.
fn place(fragment: Fragment, positions: [Vec<i64>; 2], shape: [i64; 2]) -> Layout {
    let mut layout = Layout { shape, registers: vec![], lanes: vec![], subgroups: vec![] };
    for (bit, position) in fragment.into_iter().zip(positions).flat_map(|(bits, positions)| bits.iter().zip(positions))
    {
        let (images, number) = match *bit {
            Bit::Register(number) => (&mut layout.registers, number),
            Bit::Lane(number) => (&mut layout.lanes, number),
            Bit::Subgroup(number) => (&mut layout.subgroups, number),
        };
        images.resize(images.len().max(number + 1), 0);
        images[number] = position;
    }
    layout
}

/// The result of one instruction, at the corner of a tile.
pub fn corner(instruction: &MatrixInstruction, shape: [i64; 2]) -> Layout {
    let positions = [units(shape[0]).map(|row| row * shape[1]).collect(), units(shape[1]).collect()];
    place(instruction.fragments[2], positions, shape)
}

/// The layout of a product. Each subgroup gets as square a part as it can, which needs the fewest factors; or with
/// `by_rows`, whole rows if there are enough.
pub fn product_layout(instruction: &MatrixInstruction, shape: [i64; 2], threads: Threads, by_rows: bool) -> Layout {
    let (mut layout, own, mut part) = (corner(instruction, shape), instruction.shape(), shape);
    while layout.subgroups.len() < threads.subgroups.ilog2() as usize {
        let axes = if by_rows || instruction.subgroups() > 1 || part[0] >= part[1] { [0, 1] } else { [1, 0] };
        let image = axes.into_iter().find(|&axis| part[axis] > own[axis]).map_or(0, |axis| {
            part[axis] /= 2;
            part[axis] * layout.step(axis)
        });
        layout.subgroups.push(image);
    }
    for axis in [1, 0] {
        let step = own[axis] * layout.step(axis);
        layout.registers.extend(units(part[axis] / own[axis]).map(|unit| unit * step));
    }
    layout
}

/// Whether a product in this layout is made of results of `instruction`.
pub fn fits(instruction: &MatrixInstruction, product: &Layout) -> bool {
    let corner = corner(instruction, product.shape);
    (0..2).all(|axis| instruction.shape()[axis] <= product.shape[axis])
        && product.lanes == corner.lanes
        && product.subgroups.starts_with(&corner.subgroups)
        && product.registers.starts_with(&corner.registers)
}

/// How a product is computed from its factors.
pub struct Multiplier {
    /// Without one, each lane adds outer products.
    pub instruction: Option<&'static MatrixInstruction>,
    /// The layout in which each factor is needed. With an instruction its fragment has the first registers, and the
    /// rest of the depth the last. Without one it covers only the first few steps of the depth.
    pub readers: [Layout; 2],
}

/// The shape of a factor. `side` is the axis that it shares with the product, and the other is the depth.
fn factor_shape(product: &Layout, side: usize, depth: i64) -> [i64; 2] {
    if side == 0 { [product.shape[0], depth] } else { [depth, product.shape[1]] }
}

/// The layout of what each thread needs of a factor for one step of the depth.
fn shadow(product: &Layout, side: usize, depth: i64) -> Layout {
    let shape = factor_shape(product, side, depth);
    product.map(shape, |position| product.coordinate(position, side) * if side == 0 { depth } else { 1 })
}

impl Multiplier {
    /// For factors that are both read from shared memory.
    pub fn new(
        instruction: Option<&'static MatrixInstruction>,
        product: &Layout,
        depth: i64,
        sums: Scalar,
        target: &Target,
    ) -> Self {
        let Some(instruction) = instruction else {
            // A lane with few sums takes more steps at once, so that the loop costs as little beside them.
            let run = target.vector_bytes / sums.bytes().max(4);
            let steps = depth.min(if product.count() <= FEW_SUMS { 2 * run } else { run });
            let readers = [0, 1].map(|side| {
                let mut reader = shadow(product, side, depth);
                let step = reader.step(1 - side);
                reader.registers.extend(units(steps).map(|unit| unit * step));
                reader
            });
            return Self { instruction, readers };
        };
        let (bytes, bits) = (instruction.factors.bytes(), instruction.fragments[0][1]);
        let own = (0..).zip(bits).filter(|(_, bit)| matches!(bit, Bit::Lane(_))).map(|(number, _)| 1 << number);
        let own: Vec<i64> = own.collect();
        // Where lanes read for themselves, each gets as long a run of the depth as one read can fetch.
        let is_dealt = target.matrix_loads.iter().any(|load| !load.transposes && load.element_bytes == bytes);
        let run = if is_dealt { own[0] } else { (target.vector_bytes / bytes).min(depth >> own.len()) };
        Self::in_order(instruction, product, depth, &own.iter().map(|step| step / own[0] * run).collect::<Vec<_>>())
    }

    /// For a left factor that stays in its registers, if its layout allows that.
    pub fn holding(instruction: &'static MatrixInstruction, product: &Layout, lhs: &Layout) -> Option<Self> {
        let lanes = instruction.fragments[0][1].iter().filter(|bit| matches!(bit, Bit::Lane(_)));
        let steps = lanes.map(|&bit| lhs.image(bit).map(|image| lhs.coordinate(image, 1)).filter(|&step| step != 0));
        let steps = steps.collect::<Option<Vec<_>>>()?;
        // A group reads the right factor by itself, and so takes the depth in order.
        let in_order = (0..).zip(instruction.fragments[0][1]).filter(|(_, bit)| matches!(bit, Bit::Lane(_)));
        if instruction.subgroups() > 1 && in_order.map(|(number, _)| 1 << number).ne(steps.iter().copied()) {
            return None;
        }
        let this = Self::in_order(instruction, product, lhs.shape[1], &steps);
        (this.readers[0].threads() == lhs.threads()).then_some(this)
    }

    /// With these steps of the depth on the instruction's lanes, and the others in order on registers.
    fn in_order(instruction: &'static MatrixInstruction, product: &Layout, depth: i64, on_lanes: &[i64]) -> Self {
        let readers = [0, 1].map(|side| {
            let (shadow, fragment) = (shadow(product, side, depth), instruction.fragments[side]);
            let [kept, deep] = [side, 1 - side].map(|axis| shadow.step(axis));
            let (mut lanes, mut others) = (on_lanes.iter().copied(), units(depth).filter(|k| !on_lanes.contains(k)));
            let step = |bit: &Bit| if matches!(bit, Bit::Lane(_)) { lanes.next() } else { others.next() };
            let mut positions = [
                units(instruction.shape()[side]).map(|unit| unit * kept).collect(),
                fragment[1 - side].iter().filter_map(step).map(|k| k * deep).collect(),
            ];
            positions.rotate_left(side);
            let mut reader = Layout { subgroups: shadow.subgroups, ..place(fragment, positions, shadow.shape) };
            let repeats = shadow.registers.into_iter().filter(|&image| image >= instruction.shape()[side] * kept);
            reader.registers.extend(repeats.chain(others.map(|k| k * deep)));
            reader
        });
        Self { instruction: Some(instruction), readers }
    }

    /// The loads that may fetch its factors, besides plain ones.
    pub fn loads(&self, target: &Target) -> &'static [MatrixLoad] {
        if self.instruction.is_some() { target.matrix_loads } else { &[] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::TARGETS;

    #[test]
    fn every_instruction_covers_its_tiles_and_feeds_itself() {
        for target in TARGETS {
            for instruction in target.matrix_instructions {
                let threads = Threads { lanes: target.lanes, subgroups: 4 };
                let product = product_layout(instruction, [128, 64], threads, true);
                let chained = Multiplier::holding(instruction, &product, &product);
                // A lane holds two neighbouring sums but one 32-bit factor, and a group cannot reorder the depth.
                let must_reorder = instruction.subgroups() > 1 && instruction.name.ends_with("tf32");
                assert_eq!(chained.is_none(), must_reorder, "{}", instruction.name);
                let fresh = Multiplier::new(Some(instruction), &product, 32, Scalar::F32, target);
                assert!(fits(instruction, &product), "{}", instruction.name);
                for layout in
                    chained.iter().flat_map(|chained| &chained.readers).chain(&fresh.readers).chain([&product])
                {
                    assert!(layout.spreads_over(threads), "{} {layout:?}", instruction.name);
                }
            }
        }
    }
}

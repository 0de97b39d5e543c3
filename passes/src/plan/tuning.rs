//! Tuned schedules, which reach `plan` as an attribute of the module.
//!
//! A *choice* names a variant by a hash of its fusion and its default schedule, and changes some of that schedule's
//! counts and flags, its *knobs*. It becomes one more variant, just before the default, for calls in which the
//! fusion's axes have exactly the sizes that it was tuned and checked on. One that does not fit is left out.

use std::collections::{BTreeMap, HashMap};

use sateen_dialects::graph::Fusion;
use sateen_dialects::ir::{Attr, Builder, Location, Op, Value};
use sateen_dialects::keywords::Predicate;
use sateen_dialects::size::Size;
use sateen_dialects::tile::SCHEDULE;
use sateen_runtime::encoding::blake3;
use sateen_runtime::plan::{Plan, Slot};

use crate::fuse::NAME;
use crate::schedule::{Schedule, Variant};
use crate::target::Target;

/// On a module: a list of choices, each `{variant = "HASH", sizes = array<i64: ..>, knobs = {tile.1 = 512, ..}}`.
pub const TUNING: &str = "sateen.tuning";
/// On a module: its plan is to show its [`sites`].
pub const SURVEYED: &str = "sateen.surveyed";
/// On a `plan.check` that cannot fail: its right side says whether a call uses this variant. The fusion's sizes are
/// the right sides of the next checks.
const SITE: &str = "site";

/// The entries of a schedule that say what goes where, not how much.
const FIXED: [&str; 2] = ["axes", "parts"];
/// A flag that may be set if a sibling variant has it, whose bounds are only advice.
const STREAMING: &str = "streaming";
/// The counts that a GPU's schedule may leave out: the value that they then have, or 0 if a later stage decides, and
/// values to try. Only the first is for kernels without a dot.
const UNSTATED: [(&str, i64, &[i64]); 4] =
    [("subgroups", 1, &[]), ("stages", 0, &[2, 4, 3]), ("matrix", 0, &[16, 32]), ("group", 1, &[8])];
/// How far a choice may move: one count; a tile's elements; a GPU lane's share; the terms of one accumulator.
const MAX_FACTOR: i64 = 256;
const MAX_GROWTH: i64 = 16;
const MAX_SHARE_GROWTH: i64 = 4;
const MAX_TERMS_GROWTH: i64 = 2;
/// Counts up to this, such as a pipeline's stages, also move by one.
const SMALL_COUNT: i64 = 8;

/// Changes to one variant's schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The variant's hash.
    pub variant: String,
    /// The sizes of its fusion's axes in the calls that are meant.
    pub sizes: Vec<i64>,
    /// The knobs that change. An entry of an array is `name.position`, and a flag is 0 or 1.
    pub knobs: BTreeMap<String, i64>,
}

impl Choice {
    /// The value of [`TUNING`] for these choices.
    pub fn attr(near: Location, choices: &[Self]) -> Attr {
        let one = |Self { variant, sizes, knobs }: &Self| {
            let knobs: Vec<_> = knobs.iter().map(|(name, &value)| (&**name, Attr::i64(near, value))).collect();
            let (variant, sizes) = (Attr::string(near, variant), Attr::ints(near, sizes));
            Attr::dictionary(near, &[("variant", variant), ("sizes", sizes), ("knobs", Attr::dictionary(near, &knobs))])
        };
        Attr::list(near, &choices.iter().map(one).collect::<Vec<_>>())
    }

    fn read(attr: Attr) -> Option<Self> {
        let knobs = attr.get("knobs")?.entries()?.into_iter().map(|(name, value)| Some((name, value.as_int()?)));
        let (variant, sizes) = (attr.get("variant")?.as_string()?, attr.get("sizes")?.as_ints()?);
        Some(Self { variant, sizes, knobs: knobs.collect::<Option<_>>()? })
    }
}

/// A count or a flag of a schedule.
#[derive(Clone, Debug)]
pub struct Knob {
    /// What a [`Choice`] calls it.
    pub name: String,
    /// Its default.
    pub value: i64,
    /// Whether it is 0 or 1.
    pub is_flag: bool,
    /// The fusion's axis, if it is a tile's size along one.
    pub axis: Option<usize>,
    /// Values to try, which do not follow from its default.
    pub hints: Vec<i64>,
}

impl Knob {
    /// The values to try when it has `value`, in a kernel whose axes have these sizes.
    pub fn moves(&self, sizes: &[i64], value: i64) -> Vec<i64> {
        if self.is_flag {
            return vec![1 - value];
        } else if value == 0 {
            return self.hints.clone();
        }
        // A tile gains nothing by reaching far past its axis.
        let most = self.axis.map_or(i64::MAX, |axis| (sizes[axis].max(1) as u64).next_power_of_two() as i64);
        let (start, round) = (value.min(most), |count: i64| (count as u64).next_power_of_two() as i64);
        let steps = (self.axis.is_none() && value <= SMALL_COUNT).then_some([value + 1, value - 1]);
        let others = [start * 2, start / 2, start, round(start), round(start) / 2, start * 4, start / 4];
        let mut moves = Vec::new();
        for other in self.hints.iter().copied().chain(others).chain(steps.into_iter().flatten()) {
            if other != value && (1..=most).contains(&other) && !moves.contains(&other) {
                moves.push(other);
            }
        }
        moves
    }
}

/// A variant that can be tuned.
#[derive(Clone, Debug)]
pub struct Site {
    /// Its fusion's name.
    pub name: String,
    /// Its hash.
    pub variant: String,
    /// What can be changed.
    pub knobs: Vec<Knob>,
    /// The plan's size that is 1 in a call that uses it.
    pub is_used: Slot,
    /// Those that are then the sizes of its fusion's axes.
    pub sizes: Vec<Slot>,
}

/// What a module's attributes ask of `plan`.
pub(super) struct Tuning {
    choices: Vec<Choice>,
    is_surveyed: bool,
}

impl Tuning {
    pub fn around(function: Op) -> Self {
        let module = function.parent().expect("a function is in a module");
        let listed = module.attr(TUNING).and_then(Attr::as_list).unwrap_or_default();
        Self {
            choices: listed.into_iter().filter_map(Choice::read).collect(),
            is_surveyed: module.attr(SURVEYED).is_some(),
        }
    }

    /// `variants`, each after the tuned ones that are made from it.
    pub fn extend(&self, fusion: &Fusion, target: &Target, variants: Vec<Variant>) -> Vec<Variant> {
        if self.choices.is_empty() || !is_tunable(fusion) {
            return variants;
        }
        let with_tuned = |variant: &Variant| {
            let hash = hash(fusion, variant);
            let choices = self.choices.iter().filter(|choice| choice.variant == hash);
            let tuned = choices.filter_map(|choice| apply(fusion, target, variant, &variants, choice));
            tuned.chain([variant.clone()]).collect::<Vec<_>>()
        };
        variants.iter().flat_map(with_tuned).collect()
    }

    /// In a survey, notes that calls use `variant` where `chosen` holds.
    pub fn survey(&self, fusion: &Fusion, target: &Target, variant: &Variant, siblings: &[Variant], chosen: Value) {
        if !self.is_surveyed || !is_tunable(fusion) {
            return;
        }
        let b = Builder::before(fusion.op);
        let show = |size: Value| {
            let attrs = [Predicate::Le.attr(b.at), ("message", Attr::string(b.at, ""))];
            b.op("plan.check", &[b.index(0), b.select(chosen, size, b.index(0))], &[], &attrs)
        };
        let knob = |knob: &Knob| {
            let facts = [knob.value, knob.is_flag.into(), knob.axis.map_or(-1, |axis| axis as i64)];
            Attr::list(b.at, &[Attr::string(b.at, &knob.name), Attr::ints(b.at, &facts), Attr::ints(b.at, &knob.hints)])
        };
        let site = [
            Attr::string(b.at, &fusion.op.string(NAME).unwrap_or_default()),
            Attr::string(b.at, &hash(fusion, variant)),
            Attr::list(b.at, &knobs(fusion, target, variant, siblings).iter().map(knob).collect::<Vec<_>>()),
            Attr::i64(b.at, fusion.extents.len() as i64),
        ];
        show(b.index(1)).set_attr(SITE, Attr::list(b.at, &site));
        fusion.extents.iter().for_each(|&extent| _ = show(extent));
    }
}

/// The sites of a module that has been through `plan` with [`SURVEYED`], and whose launch plan this is.
pub fn sites(module: Op, plan: &Plan) -> Vec<Site> {
    let knob = |attr: Attr| {
        let [value, is_flag, axis] = attr.item(1)?.as_ints()?[..] else { return None };
        let (name, hints) = (attr.item(0)?.as_string()?, attr.item(2)?.as_ints()?);
        Some(Knob { name, value, is_flag: is_flag == 1, axis: axis.try_into().ok(), hints })
    };
    let site = |(position, check): (usize, Op)| {
        let [name, variant, knobs, rank] = check.attr(SITE)?.as_list()?[..] else { return None };
        let mut slots = plan.checks[position..].iter().map(|check| check.right);
        Some(Site {
            name: name.as_string()?,
            variant: variant.as_string()?,
            knobs: knobs.as_list()?.into_iter().filter_map(knob).collect(),
            is_used: slots.next()?,
            sizes: slots.take(rank.as_int()? as usize).collect(),
        })
    };
    let host = module.body().ops().into_iter().filter(|op| op.is("func.func")).flat_map(|host| host.body().ops());
    host.filter(|op| op.is("plan.check")).enumerate().filter_map(site).collect()
}

/// What runs once is not worth tuning, and an ordered fusion's results depend on its tile.
fn is_tunable(fusion: &Fusion) -> bool {
    fusion.op.attr("once").is_none() && !fusion.is_ordered()
}

/// A hash of all that a variant's kernel is made from. It does not depend on the program around it.
fn hash(fusion: &Fusion, variant: &Variant) -> String {
    let mut numbers = HashMap::new();
    let mut name = |value: Value| {
        let next = numbers.len();
        let constant = value.constant().map(|constant| constant.to_string()).unwrap_or_default();
        format!("%{}{constant}: {:?} ", numbers.entry(value).or_insert(next), value.scalar())
    };
    let mut text =
        format!("{} {:?} {}\n", variant.schedule.attr(fusion.op.location()), fusion.reduced, variant.parts.is_some());
    text.extend(fusion.op.body().arguments().into_iter().chain(fusion.op.operands()).map(&mut name));
    // How a call fails has no bearing on a schedule.
    for op in fusion.op.body().ops().into_iter().filter(|op| !op.is("graph.guard")) {
        text.extend([op.name(), "\n"]);
        if op.is("graph.fault") {
            text += &name(op.operand(0));
            continue;
        }
        text.extend(op.results().into_iter().chain(op.operands()).map(&mut name));
        text.extend(op.attrs().iter().map(|(key, attr)| format!("{key} = {attr} ")));
    }
    text.extend(variant.multiples.iter().map(|&(value, multiple)| format!("{}{multiple} ", name(value))));
    text.extend(variant.packed.iter().copied().map(&mut name));
    let sizes = fusion.sizes.iter().chain(fusion.accesses.iter().map(|access| &access.offset));
    text.extend(sizes.map(|size| size.describe(&|symbol| format!("s{symbol}")) + "\n"));
    blake3::hash(text.as_bytes()).to_hex()[..32].into()
}

/// The sibling that is `variant` with streaming stores.
fn streaming<'a>(variant: &Variant, siblings: &'a [Variant]) -> Option<&'a Variant> {
    let wanted = Schedule { streaming: true, ..variant.schedule.clone() };
    siblings.iter().find(|sibling| sibling.schedule == wanted && sibling.parts == variant.parts)
}

fn knobs(fusion: &Fusion, target: &Target, variant: &Variant, siblings: &[Variant]) -> Vec<Knob> {
    let (schedule, mut knobs) = (&variant.schedule, Vec::new());
    let knob = |name: &str, value, is_flag| Knob { name: name.into(), value, is_flag, axis: None, hints: Vec::new() };
    for (name, attr) in schedule.attr(fusion.op.location()).entries().unwrap_or_default() {
        match (attr.as_int(), attr.as_ints()) {
            _ if FIXED.contains(&&*name) => {}
            (Some(count), _) => knobs.push(knob(&name, count, false)),
            (_, Some(counts)) => knobs.extend(counts.into_iter().enumerate().filter_map(|(position, count)| {
                let axis = if name == "tile" { Some(schedule.axes[position]?) } else { None };
                Some(Knob { axis, ..knob(&format!("{name}.{position}"), count, false) })
            })),
            _ if attr == Attr::unit(fusion.op.location()) => knobs.push(knob(&name, 1, true)),
            _ => {}
        }
    }
    let counts = if schedule.axes[2].is_some() { &UNSTATED[..] } else { &UNSTATED[..1] };
    let counts = counts.iter().filter(|_| target.has_subgroups());
    let counts = counts.map(|&(name, value, hints)| Knob { hints: hints.into(), ..knob(name, value, false) });
    for unstated in counts.chain(streaming(variant, siblings).map(|_| knob(STREAMING, 0, true))) {
        if knobs.iter().all(|known| known.name != unstated.name) {
            knobs.push(unstated);
        }
    }
    // Another width of panel would keep a second copy of the weights.
    knobs.retain(|knob| variant.packed.is_empty() || knob.name != "tile.1");
    // A tile's sizes matter most, so a search starts with them.
    knobs.sort_by_key(|knob| knob.axis.is_none());
    knobs
}

/// `variant` as `choice` changes it, if that is allowed.
fn apply(
    fusion: &Fusion,
    target: &Target,
    variant: &Variant,
    siblings: &[Variant],
    choice: &Choice,
) -> Option<Variant> {
    let (at, knobs) = (fusion.op.location(), knobs(fusion, target, variant, siblings));
    let mut entries: BTreeMap<_, _> = variant.schedule.attr(at).entries()?.into_iter().collect();
    for (name, &value) in &choice.knobs {
        let knob = knobs.iter().find(|knob| knob.name == *name)?;
        let range =
            if knob.is_flag { 0..=1 } else { (knob.value / MAX_FACTOR).max(1)..=knob.value.max(1) * MAX_FACTOR };
        range.contains(&value).then_some(())?;
        match name.split_once('.') {
            Some((array, position)) => {
                let mut counts = entries.get(array)?.as_ints()?;
                counts[position.parse::<usize>().ok()?] = value;
                entries.insert(array.into(), Attr::ints(at, &counts))
            }
            None if !knob.is_flag => entries.insert(name.clone(), Attr::i64(at, value)),
            None if value == 1 => entries.insert(name.clone(), Attr::unit(at)),
            None => entries.remove(name),
        };
    }
    // A schedule is read from the op that has it.
    let entries: Vec<_> = entries.iter().map(|(name, &attr)| (&**name, attr)).collect();
    fusion.op.set_attr(SCHEDULE, Attr::dictionary(at, &entries));
    let schedule = Schedule::of(fusion.op);
    fusion.op.remove_attr(SCHEDULE);
    let schedule =
        schedule.ok().filter(|schedule| is_sound(fusion, target, &variant.schedule, schedule, &choice.sizes))?;

    let multiples = if schedule.streaming { &streaming(variant, siblings)?.multiples } else { &variant.multiples };
    let tuned = Variant { schedule, multiples: multiples.clone(), ..variant.clone() };
    let exactly =
        |tuned: Variant, (size, &value): (&Size, &i64)| tuned.up_to(size, value).up_to(&value.into(), size.clone());
    Some(fusion.sizes.iter().zip(&choice.sizes).fold(tuned, exactly))
}

/// Whether `new` keeps what later stages take for granted, and the bound on a sum's error, as `default` does.
fn is_sound(fusion: &Fusion, target: &Target, default: &Schedule, new: &Schedule, sizes: &[i64]) -> bool {
    // A tile's side of 1 is taken to be inside its axis, so an empty axis keeps the default.
    if new == default || sizes.len() != fusion.sizes.len() || sizes.iter().any(|size| !(1..1 << 48).contains(size)) {
        return false;
    }
    let grows = |by: i64, count: &dyn Fn(&Schedule) -> f64| count(new) > by as f64 * count(default);
    let elements =
        |schedule: &Schedule| schedule.tile.iter().chain([&schedule.inner]).map(|&size| size as f64).product();
    let terms = |schedule: &Schedule| {
        fusion.reduced.iter().map(|&axis| schedule.size_along(axis) as f64).product::<f64>() * schedule.steps as f64
    };
    let covers = |axis: usize| new.size_along(axis) >= sizes[axis];
    let is_bad_on_a_gpu = grows(MAX_SHARE_GROWTH, &|schedule| elements(schedule) / schedule.subgroups as f64)
        || new.stages.is_some_and(|stages| stages > crate::gpu::MAX_STAGES)
        || new.matrix.is_some_and(|rows| target.matrix_instructions.iter().all(|row| row.shape()[0] != rows))
        || new.subgroups * target.lanes > crate::gpu::MAX_THREADS
        || new.tile.iter().chain([&new.inner, &new.subgroups]).any(|&count| !(count as u64).is_power_of_two());
    // A streaming store needs every tile of a row to start at a whole vector.
    let is_ragged = new.tile[1] % target.vector_bytes != 0 && !new.axes[1].is_some_and(covers);
    !(grows(MAX_GROWTH, &elements)
        || new.axes[2].is_none() && grows(MAX_TERMS_GROWTH, &terms)
        || new.resident && !fusion.reduced.iter().copied().all(covers)
        || new.streaming && is_ragged
        || target.has_subgroups() && is_bad_on_a_gpu)
}

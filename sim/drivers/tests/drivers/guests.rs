//! Calls inside a framework, which owns the streams and the memory, and captures streams by itself.

use std::cell::RefCell;
use std::sync::Arc;

use sateen_runtime::guest::{Framework, Guest, GuestExecutable, Returned};
use sateen_runtime::plan::{Buffer, Launch, Parameter, Plan};
use sateen_runtime::{Array, DType, Device, Error, Result, Stream};

use crate::{MOCK, assert_fails, load, on_each_gpu, plans, vector};

/// A stream of the framework, and all the memory that it has handed out, which it never reuses.
struct Owner {
    device: Device,
    stream: Stream,
    blocks: RefCell<Vec<Array>>,
    /// Blocks that were made beforehand, since making one would wait.
    spare: RefCell<Vec<Array>>,
    shared: RefCell<usize>,
}

impl Owner {
    fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            stream: device.new_stream().unwrap(),
            blocks: RefCell::default(),
            spare: RefCell::new((0..16).map(|_| vector(&[-1; 64], device)).collect()),
            shared: RefCell::default(),
        }
    }

    fn call(&self, executable: &GuestExecutable<Array>, arguments: &[&Array]) -> Result<Array> {
        // SAFETY: the tests wait for each write to an argument, and keep the arguments.
        let mut results = unsafe { executable.call(&mut &*self, arguments) }?;
        Ok(match results.remove(0) {
            Returned::New(block) => block,
            Returned::Argument(position) => arguments[position].clone(),
        })
    }

    fn read(&self, array: &Array) -> Vec<i32> {
        self.stream.synchronize().unwrap();
        array.to_vec().unwrap()
    }

    /// Calls a function of the driver, by its two names, on two words.
    fn drive(&self, [cuda, hip]: [&str; 2], first: u64, second: u64) {
        let name = if self.device.name().starts_with("hip") { hip } else { cuda };
        // SAFETY: each function takes its arguments in registers, where a third that is 0 is the flags or ignored.
        let function = unsafe { MOCK.get::<extern "C" fn(u64, u64, u64) -> u32>(name) }.unwrap();
        assert_eq!(self.device.with_current(|| function(first, second, 0)).unwrap(), 0, "{name}");
    }

    /// Captures `body` in the strictest mode, as PyTorch does.
    fn capture<T>(&self, body: impl FnOnce() -> T) -> (Graph<'_>, T) {
        let mut graph = 0_u64;
        let mut ready = 0_u64;
        self.drive(["cuStreamBeginCapture_v2", "hipStreamBeginCapture"], self.stream.raw(), 0);
        let value = body();
        self.drive(["cuStreamEndCapture", "hipStreamEndCapture"], self.stream.raw(), (&raw mut graph) as u64);
        self.drive(["cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"], (&raw mut ready) as u64, graph);
        self.drive(["cuGraphDestroy", "hipGraphDestroy"], graph, 0);
        (Graph { owner: self, ready }, value)
    }
}

struct Graph<'a> {
    owner: &'a Owner,
    ready: u64,
}

impl Graph<'_> {
    fn replay(&self, on: &Owner) {
        on.drive(["cuGraphLaunch", "hipGraphLaunch"], self.ready, on.stream.raw());
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        self.owner.drive(["cuGraphExecDestroy", "hipGraphExecDestroy"], self.ready, 0);
    }
}

// SAFETY: the stream is the device's, and no block is reused.
unsafe impl Framework for &Owner {
    type Block = Array;
    type Error = Error;

    fn stream(&self) -> u64 {
        self.stream.raw()
    }

    fn allocate(&mut self, bytes: u64) -> Result<(Array, u64)> {
        let spare = self.spare.borrow_mut().pop().ok_or_else(|| Error::Invalid("the framework is full".into()))?;
        let block = spare.view(&[bytes as usize / 4], &[1], 0)?;
        self.blocks.borrow_mut().push(block.clone());
        Ok((block, spare.address()))
    }

    fn allocate_result(&mut self, _: usize, dtype: DType, shape: &[usize], bytes: u64) -> Result<(Array, u64)> {
        assert_eq!((dtype, shape), (DType::I32, &[bytes as usize / 4][..]));
        self.allocate(bytes)
    }

    fn share(&mut self, _: &Array) -> Result<()> {
        *self.shared.borrow_mut() += 1;
        Ok(())
    }

    fn run_unlocked(&mut self, work: &mut dyn FnMut()) {
        work();
    }
}

fn waits() -> usize {
    // SAFETY: the type is the function's.
    unsafe { MOCK.get::<extern "C" fn() -> usize>("sateen_mock_waits") }.unwrap()()
}

fn adopt(guest: &Arc<Guest>, plan: Plan, gpu: &Device, weight: Option<&Array>) -> GuestExecutable<Array> {
    let mut executable = load(plan, gpu);
    if let Some(weight) = weight {
        executable.bind("w", weight).unwrap();
    }
    guest.adopt(executable).unwrap()
}

#[test]
fn a_call_takes_all_its_memory_from_the_framework_and_never_waits() {
    on_each_gpu(|gpu| {
        let owner = Owner::new(gpu);
        let guest = Guest::new(gpu).unwrap();
        let indices = vector(&[2, 0], gpu);
        let w = vector(&[1, 2], gpu);
        let take = adopt(&guest, plans::take(), gpu, None);
        let doubled = adopt(&guest, plans::doubled(), gpu, Some(&w));
        let before = (waits(), gpu.memory());
        let taken = owner.call(&take, &[&indices]).unwrap();
        let first = owner.call(&doubled, &[&taken]).unwrap();
        let second = owner.call(&doubled, &[&first]).unwrap();
        assert_eq!((waits(), gpu.memory()), before);
        // Three results, two arenas, and what is derived from the weight.
        assert_eq!(owner.blocks.borrow().len(), 6);
        assert_eq!(owner.read(&second), [126, 52]);

        owner.spare.take();
        assert_fails(owner.call(&doubled, &[&first]), &["the framework is full"]);
    });
}

#[test]
fn another_stream_waits_for_what_was_derived() {
    on_each_gpu(|gpu| {
        let one = Owner::new(gpu);
        let two = Owner::new(gpu);
        let x = vector(&[1, 2], gpu);
        let doubled = adopt(&Guest::new(gpu).unwrap(), plans::doubled(), gpu, Some(&x));
        one.call(&doubled, &[&x]).unwrap();
        for _ in 0..2 {
            assert_eq!(two.read(&two.call(&doubled, &[&x]).unwrap()), [4, 8]);
        }
        assert_eq!((one.shared.take(), two.shared.take()), (0, 1));
    });
}

#[test]
fn a_donated_argument_is_overwritten_unless_another_overlaps_it() {
    on_each_gpu(|gpu| {
        let owner = Owner::new(gpu);
        let x = vector(&[1, 2], gpu);
        let w = vector(&[10, 20], gpu);
        let add = adopt(&Guest::new(gpu).unwrap(), plans::add_in_place(), gpu, None);
        assert_eq!(owner.call(&add, &[&x, &w]).unwrap().address(), x.address());
        let sum = owner.call(&add, &[&x, &x]).unwrap();
        assert_eq!((owner.read(&sum), owner.read(&x)), (vec![22, 44], vec![11, 22]));
    });
}

#[test]
fn everything_from_loading_on_may_happen_during_a_capture() {
    on_each_gpu(|gpu| {
        let capturing = Owner::new(gpu);
        let replaying = Owner::new(gpu);
        let indices = vector(&[0, 1], gpu);
        let w = vector(&[1, 2], gpu);
        let (graph, (guest, sum)) = capturing.capture(|| {
            let guest = Guest::new(gpu).unwrap();
            let taken = capturing.call(&adopt(&guest, plans::take(), gpu, None), &[&indices]).unwrap();
            let sum = capturing.call(&adopt(&guest, plans::doubled(), gpu, Some(&w)), &[&taken]).unwrap();
            (guest, sum)
        });
        // The executables are gone, but the graph needs their kernels and constants.
        guest.collect().unwrap();
        graph.replay(&replaying);
        assert_eq!(replaying.read(&sum), [22, 44]);
        indices.write(&[2, 2]).unwrap();
        w.write(&[5, 6]).unwrap();
        graph.replay(&replaying);
        assert_eq!(replaying.read(&sum), [70, 72]);

        indices.write(&[0, 3]).unwrap();
        graph.replay(&replaying);
        replaying.stream.synchronize().unwrap();
        assert!(guest.has_fault());
        assert_fails(guest.synchronize(), &["out of range"]);
    });
}

#[test]
fn a_replay_starts_with_no_failed_call_in_the_status() {
    on_each_gpu(|gpu| {
        // Adds `x` to the status for its result, and then writes `x + x` there. The third word is a call's number.
        let mut plan = plans::add();
        plan.launches = vec![plans::launch(0, &[0, 0, 2]), plans::launch(0, &[0, 0, 2])];
        plan.launches[0].parameters[1] = Parameter::Status;
        plan.launches[1].parameters[2] = Parameter::Status;
        let owner = Owner::new(gpu);
        let x = vector(&[0, 0, 7, 0], gpu);
        let executable = adopt(&Guest::new(gpu).unwrap(), plan, gpu, None);
        let (graph, sum) = owner.capture(|| owner.call(&executable, &[&x, &x]).unwrap());
        for _ in 0..2 {
            graph.replay(&owner);
            assert_eq!(owner.read(&sum), [0, 0, 7, 0]);
        }
    });
}

#[test]
fn a_capture_neither_uses_nor_replaces_what_was_derived() {
    on_each_gpu(|gpu| {
        let owner = Owner::new(gpu);
        let x = vector(&[1, 2], gpu);
        let w = vector(&[10, 20], gpu);
        let doubled = adopt(&Guest::new(gpu).unwrap(), plans::doubled(), gpu, Some(&w));
        let (_never_replayed, _) = owner.capture(|| owner.call(&doubled, &[&x]).unwrap());
        assert_eq!(owner.read(&owner.call(&doubled, &[&x]).unwrap()), [22, 44]);
        let (graph, sum) = owner.capture(|| owner.call(&doubled, &[&x]).unwrap());
        w.write(&[0, 0]).unwrap();
        graph.replay(&owner);
        assert_eq!(owner.read(&sum), [2, 4]);
    });
}

#[test]
fn a_fault_is_reported_once_by_the_next_call_or_wait_outside_a_capture() {
    on_each_gpu(|gpu| {
        let one = Owner::new(gpu);
        let two = Owner::new(gpu);
        let guest = Guest::new(gpu).unwrap();
        let bad = vector(&[9], gpu);
        let good = vector(&[1], gpu);
        let take = adopt(&guest, plans::take(), gpu, None);
        let add = adopt(&guest, plans::add(), gpu, None);
        one.call(&take, &[&bad]).unwrap();
        assert_fails(guest.synchronize(), &["out of range"]);
        guest.synchronize().unwrap();

        one.call(&take, &[&bad]).unwrap();
        one.stream.synchronize().unwrap();
        two.capture(|| two.call(&add, &[&good, &good]).unwrap());
        assert_fails(two.call(&add, &[&good, &good]), &["out of range"]);
        assert_eq!(two.read(&two.call(&take, &[&good]).unwrap()), [20]);
        guest.synchronize().unwrap();
    });
}

#[test]
fn what_a_faulty_launch_derived_is_not_used_in_silence() {
    on_each_gpu(|gpu| {
        // Looks the bound indices up once, and doubles that in each call.
        let mut plan = plans::take();
        plan.arguments[0].bound = true;
        plan.buffers.push(Buffer::Derived(plans::BYTES));
        plan.kernels.push("add".into());
        plan.launches[0].parameters[2] = Parameter::Buffer(3);
        plan.launches = vec![Launch { once: true, ..plan.launches[0].clone() }, plans::launch(1, &[3, 3, 1])];
        let mut executable = load(plan, gpu);
        executable.bind(0, &vector(&[9], gpu)).unwrap();
        let owner = Owner::new(gpu);
        let guest = Guest::new(gpu).unwrap();
        let executable = guest.adopt(executable).unwrap();
        for _ in 0..2 {
            owner.call(&executable, &[]).unwrap();
            assert_fails(guest.synchronize(), &["out of range"]);
        }
    });
}

#[test]
fn a_dropped_executable_is_unloaded_only_after_its_work() {
    on_each_gpu(|gpu| {
        let owner = Owner::new(gpu);
        let guest = Guest::new(gpu).unwrap();
        let indices = vector(&[1], gpu);
        let used = gpu.memory().used;
        let taken = owner.call(&adopt(&guest, plans::take(), gpu, None), &[&indices]).unwrap();
        assert!(gpu.memory().used > used);
        guest.collect().unwrap();
        assert_eq!((gpu.memory().used, taken.to_vec::<i32>().unwrap()), (used, vec![20]));
    });
}

//! Arrays: their views, their limits, and who owns their memory.

use std::sync::Arc;

use sateen_runtime::{Array, DType, Device, Error, Pinned, f16};

use crate::{message, vector};

#[test]
fn views_read_and_write_the_right_elements() {
    let all = vector(&(0..24).collect::<Vec<_>>());
    let read = |shape: &[usize], strides: &[usize], offset| all.view(shape, strides, offset)?.to_vec::<i32>();
    assert_eq!(read(&[3, 2], &[1, 3], 0).unwrap(), [0, 3, 1, 4, 2, 5]);
    assert_eq!(read(&[2, 2, 2], &[12, 4, 1], 6).unwrap(), [6, 7, 10, 11, 18, 19, 22, 23]);
    assert_eq!(read(&[2, 3], &[1, 0], 22).unwrap(), [22, 22, 22, 23, 23, 23]);
    assert_eq!(read(&[], &[], 23).unwrap(), [23]);
    assert_eq!(read(&[0, 5], &[99, 99], 99).unwrap(), []);
    assert_eq!(
        message(read(&[2, 2], &[12, 1], 11)),
        "a view with shape [2, 2], strides [12, 1] and offset 11 needs 25 elements, but the memory holds 24"
    );
    assert!(message(read(&[3], &[usize::MAX / 2], 0)).contains("overflows"));
    assert!(read(&[1], &[1], usize::MAX).is_err());

    let spaced = all.view(&[2], &[2], 1).unwrap();
    let copy = spaced.reshape(&[2, 1]).unwrap();
    spaced.write(&[-1, -3]).unwrap();
    assert_eq!(read(&[5], &[1], 0).unwrap(), [0, -1, 2, -3, 4]);
    assert_eq!(copy.to_vec::<i32>().unwrap(), [1, 3]);
}

#[test]
fn contents_must_fit_the_type_and_shape() {
    let cpu = Device::cpu();
    let flags = Array::from_slice(&[true, false], &[2], &cpu).unwrap();
    let bad = "element 1 is 2, but a boolean must be 0 or 1";
    assert_eq!(message(Array::from_bytes(DType::Bool, &[1, 2], &[2], &cpu)), bad);
    assert_eq!(message(flags.write_bytes(&[1, 2])), bad);
    let mut pinned = Pinned::zeros(2, &cpu).unwrap();
    pinned[1] = 2;
    assert_eq!(message(cpu.stream().upload(pinned, &flags)), bad);
    assert_eq!(flags.to_vec::<bool>().unwrap(), [true, false]);
    assert_eq!(message(flags.to_vec::<f16>()), "cannot read an array of i1 as f16");
    assert_eq!(
        message(Array::from_slice(&[1f32; 5], &[2, 3], &cpu)),
        "shape [2, 3] holds 6 elements of f32 (24 bytes), but 20 bytes were given"
    );
}

#[test]
fn absurd_sizes_are_errors() {
    let cpu = Device::cpu();
    assert!(message(Array::zeros(DType::F64, &[1 << 31, 1 << 31], &cpu)).contains("too large"));
    for size in [1 << 55, 1 << 62] {
        assert!(matches!(Array::zeros(DType::U8, &[size], &cpu), Err(Error::OutOfMemory { .. })));
    }
    let broadcast = vector(&[1]).view(&[1 << 58], &[0], 0).unwrap();
    assert!(matches!(broadcast.to_vec::<i32>(), Err(Error::OutOfMemory { .. })));
    assert!(Array::zeros(DType::F32, &[0, 1 << 40, 1 << 40], &cpu).unwrap().is_empty());
}

#[test]
fn borrowed_memory_is_shared_and_outlived_by_its_owner() {
    let owner = Arc::new([1i32, 2, 3, 4]);
    let address = owner.as_ptr() as u64;
    // SAFETY: the owner keeps the elements, which nothing writes to.
    let array = unsafe { Array::from_raw(DType::I32, address, &[2], &[3], Device::cpu().stream(), owner.clone()) };
    let last = array.unwrap().view(&[1], &[1], 3).unwrap();
    assert_eq!((last.address(), last.to_vec::<i32>().unwrap()), (address + 12, vec![4]));
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(last);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn memory_is_reused_and_idle_memory_is_bounded() {
    let cpu = Device::cpu_with_threads(1).unwrap();
    let ones = Array::from_slice(&vec![1u8; 3 << 20], &[3 << 20], &cpu).unwrap();
    let address = ones.address();
    drop(ones);
    let zeros = Array::zeros(DType::U8, &[3 << 20], &cpu).unwrap();
    assert_eq!(zeros.address(), address);
    assert!(zeros.to_bytes().unwrap() == vec![0; 3 << 20]);
    drop(zeros);
    for size in 1..=24 {
        Array::zeros(DType::U8, &[size << 20], &cpu).unwrap();
        assert!(cpu.memory().cached <= (64 + 3 * 24) << 20);
    }
    cpu.trim();
    assert_eq!(cpu.memory(), Default::default());
}

#[test]
fn large_arrays_of_other_sizes_share_memory() {
    let cpu = Device::cpu_with_threads(1).unwrap();
    let held = || cpu.memory().used + cpu.memory().cached;
    let filled = |mebibytes: usize, byte: u8| Array::from_slice(&vec![byte; mebibytes << 20], &[mebibytes << 20], &cpu);
    drop(filled(24, 0));
    for sizes in [[3, 7, 14], [11, 11, 2], [5, 6, 9]] {
        let arrays = sizes.map(|size| filled(size, size as u8).unwrap());
        assert_eq!(held(), 24 << 20);
        for (array, size) in arrays.iter().zip(sizes) {
            assert!(array.to_bytes().unwrap() == vec![size as u8; size << 20]);
        }
    }
    // What is too short to serve a request goes back to the system, once there is much of it.
    let mut arrays: Vec<_> = (0..60).map(|_| Some(Array::zeros(DType::U8, &[4 << 20], &cpu).unwrap())).collect();
    arrays.iter_mut().step_by(2).for_each(|array| *array = None);
    let _large = Array::zeros(DType::U8, &[120 << 20], &cpu).unwrap();
    assert!(held() <= (240 + 64) << 20, "{} bytes are held", held());
}

#[test]
fn a_copy_between_borrowed_arrays_that_overlap_is_refused() {
    let mut cells = [1, 2, 3, 4];
    let cpu = Device::cpu();
    let address = cells.as_mut_ptr() as u64;
    // SAFETY: `cells` outlives the arrays.
    let borrow = |at: u64| unsafe { Array::from_raw(DType::I32, address + 4 * at, &[2], &[1], cpu.stream(), ()) };
    let [first, middle, last] = [0, 1, 2].map(|at| borrow(at).unwrap());
    assert_eq!(message(cpu.stream().copy(&first, &middle)), "cannot copy between two views of the same memory");
    cpu.stream().copy(&first, &last).unwrap();
    assert_eq!(middle.to_vec::<i32>().unwrap(), [2, 1]);
}

//! Updates and scatters: when they work in place, that nobody sees it, and what a bad position does.

use sateen::jit::Config;
use sateen::{Argument, Array, Attention, Combine, Convolution, DType, Device, Dim, Graph, Pool, Scalar, Tensor, jit};

use crate::{GPUS, array, compiler};

fn devices() -> impl Iterator<Item = Device> {
    GPUS.iter().map(|gpu| sateen::open_device(&format!("sim:{gpu}")).unwrap()).chain([Device::cpu()])
}

fn vector(elements: &[f32]) -> Tensor {
    Tensor::from_slice(elements, &[elements.len()], &Device::cpu())
}

fn address(tensor: &Tensor) -> u64 {
    tensor.array().unwrap().address()
}

/// One step of decoding: the attention of a new entry over all so far, and the cache that holds them.
fn decode(cache: &Tensor, entry: &Tensor, past: Dim) -> (Tensor, Tensor) {
    let cache = cache.update(1, &past, &(entry * 2.0));
    let seen = cache.narrow(1, 0, past + entry.dim(1));
    (entry.attention(&seen, &seen, Attention::scaled(0.5)), cache)
}

#[test]
fn a_built_decoding_step_writes_one_entry_into_its_donated_cache() {
    let graph = Graph::new("step");
    let entry = graph.input("entry", DType::F32, (Dim::ANY, 1, 8));
    let cache = graph.argument(Argument::new(DType::F32, (Dim::ANY, Dim::ANY, 8)).donated_to(1));
    let (mixed, cache) = decode(&cache, &entry, graph.input("past", DType::U8, (0, Dim::ANY)).dim(1));
    let program = graph.finish([mixed, cache]).unwrap();
    for device in devices() {
        let step = compiler().compile(&program, &device).unwrap();
        let mut cache = Array::zeros(DType::F32, &[2, 3, 8], &device).unwrap();
        let place = cache.address();
        for past in 0..3 {
            let entry = Array::from_slice(&[past as f32 + 1.0; 16], &[2, 1, 8], &device).unwrap();
            let size = Array::zeros(DType::U8, &[0, past], &device).unwrap();
            assert_eq!(step.launches(&[&entry, &cache, &size]).unwrap(), 2);
            cache = step.call_donating(device.stream(), vec![entry, cache, size]).unwrap().swap_remove(1);
            assert_eq!(cache.address(), place);
        }
        assert_eq!(cache.to_vec::<f32>().unwrap(), [[2.0; 8], [4.0; 8], [6.0; 8]].concat().repeat(2));
    }
}

#[test]
fn a_jitted_decoding_step_compiles_once_and_overwrites_the_cache_that_it_is_given() {
    let _scope = Config::patch(|config| config.error_on_recompile = true);
    let step = jit(|caches: Vec<Tensor>, entry: &Tensor, past: Dim| {
        let (mixed, cache) = decode(&caches[0], entry, past);
        (mixed, vec![cache])
    });
    let mut caches = vec![Tensor::zeros(DType::F32, [2, 5, 8], &Device::cpu())];
    let mut expected = Tensor::zeros(DType::F32, [2, 5, 8], &Device::cpu());
    for past in 0..5 {
        let (entry, place) = (Tensor::randn([2, 1, 8], &Device::cpu()), address(&caches[0]));
        let (mixed, eager);
        (mixed, caches) = step.call((caches, &entry, Dim::from(past))).unwrap();
        (eager, expected) = decode(&expected, &entry, past.into());
        assert!((mixed - eager).abs().max(..).item::<f32>().unwrap() < 1e-5);
        assert!(past == 0 || address(&caches[0]) == place);
    }
    assert_eq!(caches[0].to_vec::<f32>().unwrap(), expected.to_vec::<f32>().unwrap());
}

#[test]
fn jit_overwrites_no_tensor_that_can_still_be_seen() {
    let by_value = jit(|x: Tensor, new: &Tensor| x.update(0, 1, new));
    let by_reference = jit(|x: &Tensor, new: &Tensor| x.update(0, 1, new));
    let with_original = jit(|x: Tensor, new: &Tensor| (x.update(0, 1, new), x));
    let (x, new) = (vector(&[1.0, 2.0, 3.0]), vector(&[9.0]));
    for _ in 0..2 {
        let (updated, original) = with_original.call((vector(&[1.0, 2.0, 3.0]), &new)).unwrap();
        let others =
            [by_value.call((x.clone(), &new)), by_value.call((x.reshape([3]), &new)), by_reference.call((&x, &new))];
        for updated in others.map(Result::unwrap).into_iter().chain([updated]) {
            assert_eq!(updated.to_string(), "[1. 9. 3.]");
        }
        assert_eq!([original.to_string(), x.to_string()], ["[1. 2. 3.]"; 2]);
    }
}

/// The launches and the results of a function of `[1, 2, 3, 4]`, which is donated to its first result.
fn run(build: impl FnOnce(&Tensor) -> Vec<Tensor>) -> (usize, Vec<Vec<f32>>) {
    let graph = Graph::new("f");
    let program = graph.finish(build(&graph.argument(Argument::new(DType::F32, [Dim::ANY]).donated_to(0)))).unwrap();
    let (f, x) = (compiler().compile(&program, &Device::cpu()).unwrap(), array(&[1.0_f32, 2.0, 3.0, 4.0], &[4]));
    let launches = f.launches(&[&x]).unwrap();
    let results = f.call_donating(Device::cpu().stream(), vec![x]).unwrap();
    (launches, results.iter().map(|result| result.to_vec().unwrap()).collect())
}

#[test]
fn a_destination_is_copied_only_if_it_is_read_afterwards() {
    let total = |x: &Tensor| x.sum(0).reshape([1]);
    let (launches, results) = run(|x| vec![x.update(0, 3, &total(x))]);
    assert_eq!((launches, &results[0][..]), (2, &[1.0, 2.0, 3.0, 10.0][..]));

    // Each element moves to a place that another is read from.
    let (_, results) = run(|x| vec![x.update(0, 1, &x.narrow(0, 0, 3))]);
    assert_eq!(results, [[1.0, 1.0, 2.0, 3.0]]);
    let (_, results) = run(|x| {
        let updated = x.update(0, 0, &total(x));
        vec![updated.clone(), updated * x]
    });
    assert_eq!(results, [[10.0, 2.0, 3.0, 4.0], [10.0, 4.0, 9.0, 16.0]]);
}

#[test]
fn a_temporary_that_was_read_before_is_overwritten_and_returned_under_another_shape() {
    let (launches, results) = run(|x| {
        let products = x.cumprod(0);
        vec![products.update(0, 0, &products.max(0).reshape([1]).cumprod(0)).reshape((2, Dim::ANY))]
    });
    assert_eq!((launches, &results[0][..]), (4, &[24.0, 2.0, 6.0, 24.0][..]));
}

#[test]
fn the_gradient_of_an_embedding_is_a_fill_and_a_scatter() {
    let graph = Graph::new("f");
    let (ids, rows) = (graph.input("ids", DType::I64, [Dim::ANY]), graph.input("rows", DType::F32, (Dim::ANY, 2)));
    let table = graph.full(DType::F32, [3, 2], 0).scatter(0, &ids.unsqueeze(1), &rows, Combine::Add);
    let f = compiler().compile(&graph.finish([table]).unwrap(), &Device::cpu()).unwrap();
    let arguments = [&array(&[2_i64, 0, -1], &[3]), &array(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2])];
    assert_eq!(f.launches(&arguments).unwrap(), 2);
    assert_eq!(f.call(&arguments).unwrap()[0].to_vec::<f32>().unwrap(), [3.0, 4.0, 0.0, 0.0, 6.0, 8.0]);
}

#[track_caller]
fn check_error(result: Tensor, expected: &str) {
    let error = result.array().and_then(|array| Ok(array.to_bytes()?)).unwrap_err().to_string();
    assert!(error.contains("indexing.rs") && error.contains(expected), "{error}");
}

#[test]
fn a_position_out_of_range_is_an_error_on_every_device() {
    for device in devices() {
        let [x, new] = [5, 2].map(|size| Tensor::ones(DType::F32, [size], &device));
        for at in [-6, 5, i64::MAX, i64::MIN] {
            let (start, indices) =
                (Tensor::from_slice(&[at], &[], &device), Tensor::from_slice(&[0, at], &[2], &device));
            check_error(x.narrow(0, &start, 1), "narrow has a start out of range for axis 0");
            check_error(x.update(0, &start, &new), "update has a start out of range for axis 0");
            check_error(x.gather_along(0, &indices), "gather_along has an index out of range for axis 0");
            check_error(x.scatter(0, &indices, &new, Combine::Set), "scatter has an index out of range for axis 0");
        }
        check_error(x.update(0, Scalar::from(4), &new), "update has a start out of range");
        check_error(x.narrow(0, Scalar::from(-1), 1), "narrow has a start out of range");
    }
}

#[test]
fn a_size_that_leaves_its_axis_fails_the_call() {
    let graph = Graph::new("f");
    let [x, new] = ["x", "new"].map(|name| graph.input(name, DType::F32, [Dim::ANY]));
    let f = compiler().compile(&graph.finish([x.update(0, new.dim(0) - 1, &new)]).unwrap(), &Device::cpu()).unwrap();
    let error =
        |size: usize| f.call(&[&array(&[0.0_f32; 4], &[4]), &array(&vec![0.0_f32; size], &[size])]).unwrap_err();
    assert!(error(0).to_string().contains("update starts at the negative position -1"), "{}", error(0));
    assert!(error(3).to_string().contains("past an axis of size 4 (argument 0 'x', axis 0)"), "{}", error(3));
}

#[test]
fn mistakes_name_their_cause() {
    let ones = |shape: &[usize]| Tensor::ones(DType::F32, shape, &Device::cpu());
    let (x, image, index) = (ones(&[2, 3]), ones(&[1, 4, 5]), Tensor::zeros(DType::I64, [2, 3], &Device::cpu()));
    let plain = Convolution::default;
    check_error(x.narrow(1, 2, 2), "narrow ends at 4, past an axis of size 3");
    check_error(x.narrow(1, i64::MAX, 2), "narrow has a size or an offset beyond 2^60");
    check_error(x.narrow(1, &index, 2), "narrow needs a start of rank 0, but got tensor<2x3xi64>");
    check_error(x.update(0, 0, &ones(&[1, 2])), "update needs its other axes equal, but got size 3 and size 2");
    check_error(x.pad(0, -1, -2, 0), "pad leaves the negative size -1");
    check_error(x.windows(1, 2, 1, 3), "windows cannot fit a window that spans 4 in size 3");
    check_error(x.gather_along(0, &x), "gather_along needs integer indices, but got f32");
    check_error(ones(&[0, 3]).scatter(0, &index, &x, Combine::Add), "index out of range for an axis of size 0");
    check_error(x.bitcast(DType::I64), "bitcast needs numbers of one width, but got f32 and i64");
    check_error(&x << 1, "shl needs integers, but got f32");
    check_error(image.convolve(&ones(&[2, 3, 1]), plain()), "convolve has 4 channels, but weights for 3");
    check_error(image.convolve(&ones(&[3, 2, 1]), plain().groups(2)), "cannot share 3 channels evenly");
    check_error(image.convolve(&ones(&[2, 4, 1]), plain().stride([1, 1])), "needs one stride, or one for each of 1");
    check_error(image.max_pool(Pool::new([2]).padding([2])), "pool pads by 4 in all, more than its window spans (2)");
    check_error(Tensor::uniform(DType::F32, [2], &index), "uniform needs a seed of type tensor<i64>");
}

#[test]
fn raveled_indices_pick_elements_and_a_bad_one_fails() {
    let x = Tensor::iota(DType::F32, [6], 0, &Device::cpu());
    let pick = |rows: &[i32], columns: &[i32]| {
        let [rows, columns] =
            [(rows, [2, 1]), (columns, [1, 2])].map(|(at, shape)| Tensor::from_slice(at, &shape, x.device()));
        x.gather(0, &Tensor::ravel_index(&[rows, columns], [2, 3]))
    };
    assert_eq!(pick(&[1, -2], &[-1, 0]).to_vec::<f32>().unwrap(), [5.0, 3.0, 2.0, 0.0]);
    check_error(pick(&[0, 0], &[0, 3]), "index out of range");
}

#[test]
fn seeded_numbers_have_the_same_bits_on_every_device_and_the_right_moments() {
    let draws = |seed: &Tensor| {
        let both = |dtype| [Tensor::uniform(dtype, [4000], seed), Tensor::normal(dtype, [4000], seed)];
        [DType::F32, DType::F64, DType::BF16].into_iter().flat_map(both).collect::<Vec<_>>()
    };
    let bits = |draws: &[Tensor]| draws.iter().map(|x| x.array().unwrap().to_bytes().unwrap()).collect::<Vec<_>>();
    let eager = draws(&Tensor::from_slice(&[7_i64], &[], &Device::cpu()));
    for device in devices() {
        assert!(
            bits(&jit(draws).call(&Tensor::from_slice(&[7_i64], &[], &device)).unwrap()) == bits(&eager),
            "on {device}"
        );
    }
    for (x, (mean, variance)) in eager.iter().zip([(0.5, 1.0 / 12.0), (0.0, 1.0)].into_iter().cycle()) {
        let x = x.convert(DType::F64);
        let found = [x.mean(0), (&x - mean).pow(2).mean(0)].map(|moment| moment.item::<f64>().unwrap());
        assert!(
            (found[0] - mean).abs() < 0.06 * f64::sqrt(variance) && (found[1] / variance - 1.0).abs() < 0.1,
            "{found:?}"
        );
        assert!(mean == 0.0 || (x.ge(0) & x.lt(1)).all(0).item::<bool>().unwrap());
    }
}

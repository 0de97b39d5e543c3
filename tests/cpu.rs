//! Matmuls and transposes on the CPU, for each vector width that this machine runs, on sizes at the edges of blocks
//! and tiles. The elements are small whole numbers, so every result is exact.

use sateen::{Argument, Array, DType, Device, Dim, Executable, Graph, Program, Tensor};

use crate::{array, compiler};

/// `program` as the host compiles it, and as AVX2 does if the host has wider vectors.
fn executables(program: &Program) -> Vec<Executable> {
    let mut all = vec![compiler().compile(program, &Device::cpu()).unwrap()];
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx512f") {
        // SAFETY: it was compiled just now.
        all.push(unsafe { compiler().bundle(program, &["x86-64-v3"]).unwrap().load(&Device::cpu()) }.unwrap());
    }
    all
}

fn pattern(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| f32::from(random.i8(-2..=2))).collect()
}

/// How `relu(x y + bias)` is declared.
#[derive(Clone, Copy, Debug)]
struct Layer {
    /// Whether each factor is stored transposed.
    turned: [bool; 2],
    is_bound: bool,
    dtype: DType,
}

const PLAIN: Layer = Layer { turned: [false; 2], is_bound: false, dtype: DType::F32 };

impl Layer {
    fn stored<T: Clone>(&self, side: usize, sizes: &[T; 3]) -> [T; 2] {
        [side + usize::from(self.turned[side]), side + usize::from(!self.turned[side])].map(|at| sizes[at].clone())
    }

    /// With these rows, depth and columns, of which those that are `None` are left to the call.
    fn program(&self, sizes: [Option<usize>; 3]) -> Program {
        let (graph, sizes) = (Graph::new("layer"), sizes.map(|size| size.map_or(Dim::ANY, Dim::from)));
        let [x, y] = [0, 1].map(|side| {
            let argument = Argument::new(self.dtype, self.stored(side, &sizes));
            let factor = graph.argument(if self.is_bound && side == 1 { argument.bound() } else { argument });
            if self.turned[side] { factor.swap_axes(0, 1) } else { factor }
        });
        let bias = graph.input("bias", self.dtype, [sizes[2].clone()]);
        graph.finish([(x.matmul(&y) + bias).relu().convert(DType::F32)]).unwrap()
    }

    #[track_caller]
    fn check(&self, declared: [Option<usize>; 3], calls: &[[usize; 3]]) {
        let executables = executables(&self.program(declared));
        for sizes @ &[rows, depth, columns] in calls {
            let (x, y, bias) = (pattern(rows * depth, 1), pattern(depth * columns, 2), pattern(columns, 3));
            let [[x_down, x_across], [y_down, y_across]] =
                [0, 1].map(|side| if self.turned[side] { [1, sizes[side]] } else { [sizes[side + 1], 1] });
            let element = |at: usize| {
                let (row, column) = (at / columns * x_down, at % columns * y_across);
                let (mut sum, mut k) = (bias[at % columns], 0);
                while k < depth {
                    sum += x[row + k * x_across] * y[k * y_down + column];
                    k += 1;
                }
                sum.max(0.0)
            };
            let expected: Vec<_> = (0..rows * columns).map(element).collect();
            let typed = |elements: &[f32], shape: &[usize]| -> Array {
                let elements = Tensor::from(array(elements, shape));
                elements.convert(self.dtype).array().unwrap()
            };
            let arguments =
                [typed(&x, &self.stored(0, sizes)), typed(&y, &self.stored(1, sizes)), typed(&bias, &[columns])];
            for (number, executable) in executables.iter().enumerate() {
                let result = executable.call(&arguments.each_ref()).unwrap()[0].to_vec::<f32>().unwrap();
                let wrong = result.iter().zip(&expected).position(|(got, expected)| got != expected);
                assert_eq!((result.len(), wrong), (expected.len(), None), "{self:?} {sizes:?} in executable {number}");
            }
        }
    }
}

/// Every size of an edge of a block, then each side past a tile, and each side empty.
fn awkward_sizes() -> Vec<[usize; 3]> {
    let edges = (1..=26).map(|n| [n, 1 + n * 7 % 40, 1 + n * 29 % 140]);
    let tiles =
        [[541, 19, 70], [19, 2100, 67], [7, 70, 600], [20, 33, 530], [1, 1100, 300], [300, 1100, 1], [200, 1100, 3]];
    edges.chain(tiles).chain([[0, 5, 7], [20, 0, 70], [3, 0, 70], [5, 7, 0]]).collect()
}

#[test]
fn matmuls_are_exact_in_each_layout_at_sizes_left_to_the_call() {
    for turned in [[false, false], [false, true], [true, false], [true, true]] {
        Layer { turned, ..PLAIN }.check([None; 3], &awkward_sizes());
    }
}

#[test]
fn matmuls_are_exact_at_known_sizes() {
    let all = [
        [7, 13, 5],
        [2, 70, 300],
        [13, 17, 33],
        [65, 65, 65],
        [50, 1100, 47],
        [100, 20, 600],
        [1, 50, 100],
        [9, 40, 16],
    ];
    for (number, sizes) in all.into_iter().enumerate() {
        for turned in [[false, false], [number % 2 == 0, true]] {
            Layer { turned, ..PLAIN }.check(sizes.map(Some), &[sizes]);
        }
    }
}

#[test]
fn matmuls_are_exact_in_each_type() {
    for (number, dtype) in
        [DType::F64, DType::F16, DType::BF16, DType::I16, DType::I32, DType::I64].into_iter().enumerate()
    {
        for turned in [[false, false], [number % 2 == 0, true]] {
            Layer { turned, dtype, ..PLAIN }
                .check([None, Some(21), Some(75)], &[[1, 21, 75], [5, 21, 75], [53, 21, 75]]);
        }
    }
}

#[test]
fn transposes_move_every_element() {
    for dtype in [DType::I8, DType::F16, DType::F32, DType::F64] {
        let graph = Graph::new("transpose");
        let x = graph.input("x", DType::I32, [Dim::ANY, Dim::ANY]).convert(dtype);
        let convert = compiler().compile(&graph.finish([x]).unwrap(), &Device::cpu()).unwrap();
        let graph = Graph::new("transpose");
        let x = graph.input("x", dtype, [Dim::ANY, Dim::ANY]);
        for executable in executables(&graph.finish([x.swap_axes(0, 1).convert(DType::I32)]).unwrap()) {
            for [rows, columns] in [[1, 9], [3, 2], [16, 16], [17, 47], [70, 131]] {
                let numbers: Vec<_> = (0..rows * columns).map(|at| (at % 127) as i32).collect();
                let x = convert.call(&[&array(&numbers, &[rows, columns])]).unwrap().remove(0);
                let expected: Vec<_> = (0..rows * columns).map(|at| numbers[at % rows * columns + at / rows]).collect();
                assert_eq!(
                    executable.call(&[&x]).unwrap()[0].to_vec::<i32>().unwrap(),
                    expected,
                    "{dtype} {rows}x{columns}"
                );
            }
        }
    }
}

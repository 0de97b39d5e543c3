//! Graphs built in Rust from any ops, with awkward axes, sizes and options.

use fastrand::Rng;
use sateen::{Argument, Array, Attention, Axes, Combine, Convolution, DType, Dim, Fold, Graph, Pool, Tensor, jit};

use super::graphs::{Ran, device, run};
use super::{awkward, fuzz, judge, pick};

/// Makes one op of earlier tensors.
struct Step<'a> {
    rng: Rng,
    tensors: &'a [Tensor],
    /// An empty tensor, whose last axis may be of any size.
    carrier: &'a Tensor,
}

impl Step<'_> {
    fn number(&mut self) -> i64 {
        if self.rng.u8(..3) == 0 { awkward(&mut self.rng) } else { self.rng.i64(0..4) }
    }

    fn axis(&mut self) -> i64 {
        if self.rng.u8(..20) == 0 { awkward(&mut self.rng) } else { self.rng.i64(-2..2) }
    }

    fn tensor(&mut self) -> Tensor {
        let recent = if self.rng.bool() { self.tensors.len() - 1 } else { 0 };
        pick(&mut self.rng, &self.tensors[recent..])
    }

    fn dim(&mut self) -> Dim {
        match self.rng.u8(..12) {
            0..4 => self.number().into(),
            4..6 => self.tensor().dim(self.axis()),
            6..8 => self.carrier.dim(1),
            8 => self.dim() + self.dim(),
            9 => self.dim() * self.dim(),
            10 => self.dim() - self.dim(),
            _ => self.dim() / self.dim(),
        }
    }

    fn indices(&mut self) -> Tensor {
        self.tensor().convert(pick(&mut self.rng, &[DType::I64, DType::I8, DType::U8]))
    }

    fn op(&mut self) -> Tensor {
        let x = self.tensor();
        let y = self.tensor();
        let axis = self.axis();
        let [a, b, c] = [(); 3].map(|()| self.number());
        match self.rng.u8(..30) {
            0 => x + y,
            1 => x * self.dim(),
            2 => (x << a) / y,
            3 => x.sum(Axes::kept(axis)),
            4 => x.argmax(axis),
            5 => x.cumsum(axis),
            6 | 7 => x.broadcast([vec![self.dim()], x.shape().to_vec()].concat()),
            8 => x.unsqueeze(-1).broadcast([x.shape().to_vec(), vec![self.dim()]].concat()),
            9 | 10 => x.reshape([x.shape().iter().fold(Dim::from(1), |count, dim| count * dim)]),
            11 => x.reshape([self.dim(), self.dim()]),
            12 => x.swap_axes(axis, self.axis()),
            13 => x.slice_by(axis, a..b, c),
            14 => x.slice(axis, a.wrapping_neg()..),
            15 => x.narrow(axis, self.dim(), self.dim()),
            16 => x.narrow(axis, self.indices().max([0, -1]), self.dim()),
            17 => x.update(axis, self.dim(), &y.narrow(axis, 0, self.dim())),
            18 => x.pad(axis, self.dim(), self.dim(), 1),
            19 => x.flip(axis),
            20 => x.windows(axis, self.dim(), a, b),
            21 => Tensor::concat([x, y], axis),
            22 => x.gather(axis, &self.indices()),
            23 => x.gather_along(axis, &self.indices()),
            24 => x.scatter(axis, &self.indices(), &y, pick(&mut self.rng, &[Combine::Set, Combine::Add])),
            25 => x.matmul(&y.swap_axes(-1, -2)),
            26 => x.attention(&y, &y, Attention::scaled(a as f64).causal_with_offset(self.dim())),
            27 if self.rng.bool() => {
                let options = Convolution::default().stride([a]).padding([b]).dilation([c]);
                let folded = x.fold(axis, [self.dim()], Fold::new([a]).padding([b]).dilation([c]));
                if self.rng.bool() {
                    folded
                } else {
                    x.unsqueeze(0).convolve_weights(&y.unsqueeze(0), [self.dim()], options)
                }
            }
            27 => {
                let options = Convolution::default().stride([a]).padding([b]).dilation([c]);
                let options = if self.rng.bool() { options.transposed([self.dim()]) } else { options };
                x.unsqueeze(0).convolve(&y.unsqueeze(self.rng.i64(0..2)), options.groups(self.number().max(1)))
            }
            _ => {
                let pool = Pool::new([self.number()]).stride([a]).padding([b]).dilation([c]);
                let pool = if self.rng.bool() { pool.ceil() } else { pool };
                pick(&mut self.rng, &[Tensor::max_pool, Tensor::argmax_pool, Tensor::avg_pool])(&x, pool)
            }
        }
    }
}

/// The result of each step that is no error, and those steps. The first of `given` is the carrier.
fn build(given: &[Tensor], steps: &[u64]) -> (Vec<Tensor>, Vec<u64>) {
    let mut tensors = given[1..].to_vec();
    let mut taken = Vec::new();
    for &step in steps {
        let tensor = Step { rng: Rng::with_seed(step), tensors: &tensors, carrier: &given[0] }.op();
        if tensor.dtype().is_ok() {
            tensors.push(tensor);
            taken.push(step);
        }
    }
    (tensors.split_off(given.len() - 1), taken)
}

/// Runs the steps op by op and under `jit`. With integers, whatever runs must give what the graph did.
fn repeat(arguments: Vec<Array>, steps: &[u64], expected: &[Array]) -> Result<(), String> {
    let given: Vec<_> = arguments.into_iter().map(Tensor::from).collect();
    let jitted = jit(|given: &Vec<Tensor>| build(given, steps).0).dynamic(true);
    for results in [Some(build(&given, steps).0), judge(jitted.call(&given))?].into_iter().flatten() {
        let differs =
            |(result, expected): (&Tensor, &Array)| result.array().unwrap().to_bytes().ok() != expected.to_bytes().ok();
        let is_exact = given[1].dtype().is_ok_and(|dtype| !dtype.is_float());
        if is_exact && results.len() == expected.len() && results.iter().zip(expected).any(differs) {
            return Err("the graph's results differ from those of its ops".into());
        }
    }
    Ok(())
}

#[test]
fn any_ops_on_any_sizes_are_refused_or_run() {
    let compiler = crate::compiler();
    fuzz("builder", 60, |rng| {
        let graph = Graph::new("wild");
        let device = device(rng);
        let dtype = pick(rng, &[DType::I32, DType::I64, DType::U8, DType::F32, DType::F16]);
        let mut dim = || if rng.bool() { Dim::ANY } else { (pick(rng, &[3, 3, 3, 1, 0])).into() };
        let shapes = [(DType::U8, [0.into(), Dim::ANY]), (dtype, [dim(), dim()]), (dtype, [dim(), Dim::ANY])];
        let given = shapes.map(|(dtype, shape)| graph.argument(Argument::new(dtype, shape)));
        let steps: Vec<_> = (0..rng.usize(1..9)).map(|_| rng.u64(..)).collect();
        let (results, steps) = build(&given, &steps);
        let returns_all = rng.u8(..4) == 0;
        let results = &results[if returns_all { 0 } else { results.len().saturating_sub(1) }..];
        let Some(program) = judge(graph.finish(results))? else { return Ok(false) };
        let outcome = run(rng, &compiler, &program, &device).and_then(|ran| match ran {
            Ran::Called(arguments, results) if returns_all && device.is_cpu() => {
                repeat(arguments, &steps, &results).map(|()| true)
            }
            ran => Ok(matches!(ran, Ran::Called(..))),
        });
        outcome.map_err(|fault| format!("on {device}: {fault}\n{program}"))
    });
}

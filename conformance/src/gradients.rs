//! Attention with its statistics and its gradients, on sizes that end within a block.

use sateen::{Attention, DType, Tensor};

use crate::Check;
use crate::sample::{Axis, Data, Placement, Sample, Trial};

/// Queries and keys: none, one, and one past a tile of either or of both.
const LENGTHS: [[usize; 2]; 6] = [[0, 5], [5, 0], [1, 1], [66, 5], [10, 67], [65, 70]];

/// Gives the options for these queries and keys.
type Options = fn(&mut Sample, [Axis; 2]) -> Attention;

fn input(sample: &mut Sample, dtype: DType, axes: &[Axis]) -> Tensor {
    sample.input(dtype, axes, Data::Small, Placement::default())
}

/// `heads` is how many the queries have and how many the keys have.
fn sweep(name: &str, dtype: DType, heads: [usize; 2], [head_dim, width]: [Axis; 2], options: Options) -> Check {
    let wants_mask = name == "bias";
    Check::of_trials(format!("attention/backward-{name}-{dtype}"), move || {
        // The reference is slow, so only one sweep gets the longest.
        let count = LENGTHS.len() - usize::from(dtype != DType::F16);
        let trial = |(seed, lengths): (u64, [usize; 2])| {
            let mut sample = Sample::new(seed);
            let lengths = lengths.map(Axis::dynamic);
            let [q, k, v, of_result] = [(0, head_dim), (1, head_dim), (1, width), (0, width)]
                .map(|(side, last)| input(&mut sample, dtype, &[Axis::fixed(heads[side]), lengths[side], last]));
            let attention = options(&mut sample, lengths);
            let scores = attention.scores(&q, &k);
            let attended = attention.attend(&scores, &v);
            let [of_scores, of_v] = attention.attend_backward(&scores, &v, &attended, &of_result, None);
            let mut trial = Trial::new(sample, attended.result);
            trial.results.extend([attended.max, attended.sum, of_v]);
            trial.results.extend(attention.scores_backward(&q, &k, &of_scores));
            trial.results.extend(wants_mask.then(|| attention.mask_backward(&of_scores)).flatten());
            trial
        };
        (0..).zip(LENGTHS).take(count).map(trial).collect()
    })
}

pub fn checks() -> impl Iterator<Item = Check> {
    let even = [Axis::fixed(16); 2];
    let narrow = [Axis::fixed(3); 2];
    let uneven = [Axis::fixed(5), Axis::fixed(11)];
    let deep = [Axis::dynamic(67), Axis::dynamic(65)];
    [
        sweep("causal", DType::F16, [1, 1], even, |_, _| Attention::scaled(0.25).causal()),
        sweep("grouped", DType::F32, [4, 2], narrow, |_, _| Attention::scaled(0.5).grouped().causal_with_offset(-2)),
        sweep("deep", DType::F32, [1, 1], deep, |_, _| Attention::scaled(0.03125).causal_with_offset(3)),
        sweep("masked", DType::F64, [2, 1], uneven, |sample, lengths| {
            Attention::scaled(0.5).masked(&input(sample, DType::Bool, &lengths))
        }),
        sweep("bias", DType::F32, [2, 2], narrow, |sample, lengths| {
            Attention::scaled(0.5).masked(&input(sample, DType::F32, &lengths)).causal()
        }),
        sweep("dropout", DType::BF16, [1, 1], even, |sample, _| {
            Attention::scaled(0.25).dropout(0.25, &input(sample, DType::I64, &[]))
        }),
        sweep("block-sparse", DType::F32, [4, 4], narrow, |sample, _| {
            let live = input(sample, DType::Bool, &[4, 5, 3].map(Axis::fixed));
            Attention::scaled(0.5).block_sparse(&live, [16, 24]).causal_with_offset(30)
        }),
    ]
    .into_iter()
}

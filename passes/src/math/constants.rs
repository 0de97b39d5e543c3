//! What the generated `coefficients` gives for each float format.

/// Constants as sums of floats of falling size, and the polynomials that `coefficients` describes.
pub struct Constants {
    pub ln2: [f64; 2],
    pub log2_e: [f64; 2],
    pub log10_e: [f64; 2],
    pub twelfth: [f64; 2],
    pub pi: [f64; 3],
    pub digamma_zero: [f64; 2],
    pub exp: &'static [f64],
    pub fine_exp: &'static [f64],
    pub tanh: &'static [f64],
    pub atanh: &'static [f64],
    pub sin: &'static [f64],
    pub tan: &'static [f64],
    pub asin: &'static [f64],
    pub atan: &'static [f64],
    pub sinh: &'static [f64],
    pub erfc: &'static [f64],
    pub lgamma_near_one: &'static [f64],
    pub lgamma_near_two: &'static [f64],
    pub lgamma_tail: &'static [f64],
    pub digamma: &'static [f64],
    pub digamma_tail: &'static [f64],
}

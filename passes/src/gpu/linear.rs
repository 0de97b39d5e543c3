//! Linear maps over GF(2). A vector is the bits of a number, and adding two is XOR.

/// The sum of those `images` whose position is a set bit of `input`.
pub fn apply(images: &[i64], input: i64) -> i64 {
    images.iter().enumerate().filter(|(bit, _)| input >> bit & 1 == 1).fold(0, |sum, (_, image)| sum ^ image)
}

/// The powers of two below `size`: the basis in which numbers are written.
pub fn units(size: i64) -> impl DoubleEndedIterator<Item = i64> + Clone {
    (0..size.ilog2()).map(|bit| 1 << bit)
}

/// All sums of some vectors.
#[derive(Clone, Default)]
pub struct Span {
    /// Each row with the set of added vectors that it is the sum of. No row has the top bit of an earlier one.
    rows: Vec<(i64, i64)>,
    added: u32,
}

impl Span {
    pub fn of(vectors: impl IntoIterator<Item = i64>) -> Self {
        let mut span = Self::default();
        for vector in vectors {
            span.add(vector);
        }
        span
    }

    fn eliminate(&self, vector: i64) -> (i64, i64) {
        let step = |(rest, terms), &(row, parts): &(i64, i64)| {
            if rest ^ row < rest { (rest ^ row, terms ^ parts) } else { (rest, terms) }
        };
        self.rows.iter().fold((vector, 0), step)
    }

    /// Adds a vector, and tells whether that made the span larger.
    pub fn add(&mut self, vector: i64) -> bool {
        let (rest, terms) = self.eliminate(vector);
        if rest != 0 {
            self.rows.push((rest, terms | 1 << self.added));
        }
        self.added += 1;
        rest != 0
    }

    /// The inverse of [`apply`]: a set of the added vectors, by position, whose sum is `vector`.
    pub fn solve(&self, vector: i64) -> Option<i64> {
        let (rest, terms) = self.eliminate(vector);
        (rest == 0).then_some(terms)
    }

    pub fn contains(&self, vector: i64) -> bool {
        self.solve(vector).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solving_inverts_applying() {
        let images = [0b0110, 0b0011, 0b1101, 0b0001];
        let span = Span::of(images);
        assert!((0..16).all(|input| span.solve(apply(&images, input)) == Some(input)));
    }

    #[test]
    fn dependent_vectors_add_nothing() {
        let mut span = Span::of([0b011, 0b110]);
        assert!(!span.add(0b101) && !span.add(0));
        assert_eq!(span.solve(0b100), None);
    }
}

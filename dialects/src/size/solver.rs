//! What is known of symbols from the equalities seen so far.

use std::collections::HashMap;

use super::{Atom, Size};

/// Eliminates a symbol for each equality that can be solved for one.
#[derive(Clone, Debug, Default)]
pub struct Solver {
    /// No solved symbol occurs in a solution.
    solved: HashMap<u32, Size>,
}

impl Solver {
    /// `size` in the symbols that are left.
    pub fn resolve(&self, size: &Size) -> Size {
        if self.solved.is_empty() || size.as_int().is_some() {
            return size.clone();
        }
        size.substitute(&|atom| match atom {
            Atom::Symbol(number) => self.solved.get(number).cloned(),
            _ => None,
        })
    }

    /// Learns that `left` equals `right`. Later symbols are expressed in earlier ones.
    pub fn equate(&mut self, left: &Size, right: &Size) {
        let difference = self.resolve(left) - self.resolve(right);
        let solution = difference.terms().iter().rev().find_map(|(atoms, coefficient)| {
            let [symbol @ Atom::Symbol(number)] = &atoms[..] else { return None };
            let value = Size::from(symbol.clone()) - difference.div_exact(&(*coefficient).into())?;
            (value.is_nonnegative() && !value.any(&mut |atom| atom == symbol)).then_some((*number, value))
        });
        if let Some((number, value)) = solution {
            for known in self.solved.values_mut() {
                *known = known.substitute(&|atom| (*atom == Atom::Symbol(number)).then(|| value.clone()));
            }
            self.solved.insert(number, value);
        }
    }
}

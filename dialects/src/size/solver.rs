//! What is known of symbols from the equalities seen so far.

use std::collections::HashMap;

use super::{Atom, Name, Size};

/// Eliminates a symbol for each equality that can be solved for one.
#[derive(Clone, Debug, Default)]
pub struct Solver {
    known: std::cell::RefCell<Known>,
}

#[derive(Clone, Debug, Default)]
struct Known {
    /// A solution may hold symbols that were solved after it, until it is next needed.
    solved: HashMap<u32, Size>,
    /// The names that have been resolved since the last symbol was solved.
    names: HashMap<Name, Size>,
}

impl Known {
    /// The solved symbols in `size`.
    fn solved_in(&self, size: &Size) -> Vec<u32> {
        let mut found = Vec::new();
        size.any(&mut |atom| {
            found.extend(if let Atom::Symbol(number) = atom {
                self.solved.contains_key(number).then_some(number)
            } else {
                None
            });
            false
        });
        found
    }

    /// `size` with the solutions put in, which must hold no solved symbol themselves.
    fn put_in(&mut self, size: &Size) -> Size {
        let solution =
            |atom: &Atom| if let Atom::Symbol(number) = atom { self.solved.get(number).cloned() } else { None };
        size.rewrite(&solution, &mut self.names)
    }

    fn resolve(&mut self, size: &Size) -> Size {
        // Equalities can chain as far as the program is long, so this keeps its own stack.
        let mut open: Vec<_> = self.solved_in(size).into_iter().map(|symbol| (symbol, false)).collect();
        while let Some((symbol, is_ready)) = open.pop() {
            let solution = self.solved[&symbol].clone();
            let inner = self.solved_in(&solution);
            if is_ready {
                let solution = self.put_in(&solution).abbreviated();
                self.solved.insert(symbol, solution);
            } else if !inner.is_empty() {
                open.push((symbol, true));
                open.extend(inner.into_iter().map(|symbol| (symbol, false)));
            }
        }
        self.put_in(size)
    }
}

impl Solver {
    /// `size` in the symbols that are left.
    pub fn resolve(&self, size: &Size) -> Size {
        let mut known = self.known.borrow_mut();
        if known.solved.is_empty() || size.as_int().is_some() { size.clone() } else { known.resolve(size) }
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
            let known = self.known.get_mut();
            known.solved.insert(number, value);
            known.names = HashMap::new();
        }
    }
}

//! Sizes, which may be known only at the call, and lists of them.

use std::{fmt, ops};

use super::recording::{Arithmetic, Site, mistake};
use super::{Checked, Graph, Handle, Node};

/// The size of an axis: a number, or an expression in the sizes of a call's arguments.
///
/// It comes from an integer or from [`Tensor::dim`](super::Tensor::dim), and has `+`, `-`, `*`, `/` and `%`.
#[derive(Clone)]
pub struct Dim(pub(super) Extent);

#[derive(Clone)]
pub(super) enum Extent {
    Any,
    Fixed(i64),
    Symbolic(Checked<Handle>),
}

impl Dim {
    /// In an argument, a size that the call decides. In a reshape, the size that the others leave.
    pub const ANY: Self = Self(Extent::Any);

    /// Its value, if that does not depend on the call.
    pub fn as_static(&self) -> Option<usize> {
        self.fixed().and_then(|size| size.try_into().ok())
    }

    /// The smaller of the two.
    #[track_caller]
    pub fn min(&self, other: impl Into<Self>) -> Self {
        self.combine(Arithmetic::Min, &other.into())
    }

    /// The larger of the two.
    #[track_caller]
    pub fn max(&self, other: impl Into<Self>) -> Self {
        self.combine(Arithmetic::Max, &other.into())
    }

    fn fixed(&self) -> Option<i64> {
        if let Extent::Fixed(size) = self.0 { Some(size) } else { None }
    }

    pub(super) fn node_in(&self, graph: &Graph, site: Site) -> Checked<usize> {
        match &self.0 {
            Extent::Any => Err(mistake(site, "Dim::ANY can stand only in an argument, or once in a reshape")),
            Extent::Fixed(size) => graph.lock().add(Node::Number(*size), site),
            Extent::Symbolic(value) => graph.node_of(value, site),
        }
    }

    #[track_caller]
    fn combine(&self, arithmetic: Arithmetic, other: &Self) -> Self {
        let site = Site::caller();
        Self(match (&self.0, &other.0) {
            (Extent::Symbolic(value), _) | (_, Extent::Symbolic(value)) => {
                Extent::Symbolic(value.clone().and_then(|value| {
                    let graph = value.graph;
                    let node = Node::Arithmetic(arithmetic, self.node_in(&graph, site)?, other.node_in(&graph, site)?);
                    let node = graph.lock().add(node, site)?;
                    Ok(graph.handle(node))
                }))
            }
            _ => match self.fixed().zip(other.fixed()).and_then(|(x, y)| arithmetic.apply(x, y)) {
                Some(size) => Extent::Fixed(size),
                None => Extent::Symbolic(Err(mistake(
                    site,
                    format!("{self:?} {} {other:?} is not a size", arithmetic.spellings().0),
                ))),
            },
        })
    }
}

/// The number, or `?`.
impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fixed().map_or_else(|| "?".into(), |size| size.to_string()))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! from_integers {
    ($($integer:ty)*) => {$(
        impl From<$integer> for Dim {
            fn from(size: $integer) -> Self {
                Self(Extent::Fixed((size as i128).min(i64::MAX.into()) as i64))
            }
        }
    )*};
}

from_integers!(i32 i64 usize);

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Into<Dim>> ops::$operator<T> for &Dim {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: T) -> Dim {
                self.combine(Arithmetic::$operator, &other.into())
            }
        }

        impl<T: Into<Dim>> ops::$operator<T> for Dim {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: T) -> Dim {
                self.combine(Arithmetic::$operator, &other.into())
            }
        }

        operators!($operator $method on Dim, &Dim);
    )*};
    ($operator:ident $method:ident on $($right:ty),*) => {$(
        impl ops::$operator<$right> for usize {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: $right) -> Dim {
                Dim::from(self).combine(Arithmetic::$operator, &other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

/// A list of [`Dim`]s, from an array, a slice or a vector, or from a tuple that mixes them with integers.
#[derive(Clone, Debug, Default)]
pub struct Shape(pub(super) Vec<Dim>);

impl Shape {
    /// The sizes as a type writes them, and the value of each `?`.
    pub(super) fn split(self) -> (Vec<Option<i64>>, Vec<Dim>) {
        (self.0.iter().map(Dim::fixed).collect(), self.0.into_iter().filter(|dim| dim.fixed().is_none()).collect())
    }

    /// The sizes of an argument.
    pub(super) fn declared(&self) -> Result<Vec<Option<i64>>, String> {
        match self.0.iter().any(|dim| matches!(dim.0, Extent::Symbolic(_))) {
            true => Err("an argument is declared with numbers and Dim::ANY; the ops decide which are equal".into()),
            false => Ok(self.0.iter().map(Dim::fixed).collect()),
        }
    }

    /// The product of the sizes, leaving out any [`Dim::ANY`].
    #[track_caller]
    pub(super) fn count(&self) -> Dim {
        let mut count = Dim::from(1);
        for dim in self.0.iter().filter(|dim| !matches!(dim.0, Extent::Any)) {
            count = count * dim;
        }
        count
    }
}

impl ops::Deref for Shape {
    type Target = [Dim];
    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl<T: Into<Dim>> FromIterator<T> for Shape {
    fn from_iter<I: IntoIterator<Item = T>>(dims: I) -> Self {
        Self(dims.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Dim>, const N: usize> From<[T; N]> for Shape {
    fn from(dims: [T; N]) -> Self {
        dims.into_iter().collect()
    }
}

impl<T: Into<Dim>> From<Vec<T>> for Shape {
    fn from(dims: Vec<T>) -> Self {
        dims.into_iter().collect()
    }
}

impl<T: Into<Dim> + Clone> From<&[T]> for Shape {
    fn from(dims: &[T]) -> Self {
        dims.iter().cloned().collect()
    }
}

macro_rules! from_tuples {
    ($(($($name:ident $position:tt),*))*) => {$(
        impl<$($name: Into<Dim>),*> From<($($name,)*)> for Shape {
            fn from(_dims: ($($name,)*)) -> Self {
                Self(vec![$(_dims.$position.into()),*])
            }
        }
    )*};
}

from_tuples!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
from_tuples!((A 0, B 1, C 2, D 3, E 4, F 5));

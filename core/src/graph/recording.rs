//! A function as plain data: hashed for the cache's key, and imported op for op on a miss.
//!
//! A node uses only earlier nodes, and has passed type inference.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use super::{Arithmetic, Kind, Tensor, TensorType, infer};
use crate::digest::{Digest, digest};
use crate::kernel::KernelCall;
use crate::limits::check_values;
use crate::size::Size;
use crate::source::{Checked, Position, Site, SourceError};

/// What an argument declares besides its type and strides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Attributes {
    pub name: Option<String>,
    pub bound: bool,
    pub alignment: Option<usize>,
    pub donated_to: Option<usize>,
}

/// An argument whose declaration has been checked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Declared {
    pub ty: TensorType,
    pub strides: Option<Vec<Option<i64>>>,
    pub attributes: Attributes,
}

/// How the left of two sizes stands to the right.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Relation {
    Equal,
    AtMost,
}

/// A condition on two size nodes, which every call must meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct SizeCheck {
    /// The nodes that were recorded before it.
    pub position: usize,
    pub sides: [usize; 2],
    pub relation: Relation,
    pub message: String,
}

/// A tensor or a size. The numbers are the positions of other nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Node {
    /// The argument with this position.
    Argument(usize),
    /// The size argument with this position.
    SizeArgument(usize),
    Op {
        kind: Kind,
        tensors: Vec<usize>,
        sizes: Vec<usize>,
    },
    Number(i64),
    Dim {
        tensor: usize,
        axis: usize,
    },
    Arithmetic(Arithmetic, usize, usize),
    /// A hand-written kernel. It stands for the first tensor that it writes.
    #[serde(skip_deserializing)]
    Call {
        #[serde(serialize_with = "shared")]
        kernel: Arc<KernelCall>,
        tensors: Vec<usize>,
        /// What the kernel's words take.
        sizes: Vec<usize>,
    },
    /// The tensor with this position among those that a call writes.
    Written {
        call: usize,
        position: usize,
    },
}

fn shared<S: Serializer>(kernel: &Arc<KernelCall>, serializer: S) -> Result<S::Ok, S::Error> {
    KernelCall::serialize(kernel, serializer)
}

impl Node {
    /// The nodes whose elements it uses.
    fn tensors(&self) -> &[usize] {
        if let Self::Op { tensors, .. } | Self::Call { tensors, .. } = self { tensors } else { &[] }
    }

    /// The nodes that it uses.
    pub fn operands(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Argument(_) | Self::SizeArgument(_) | Self::Number(_) => vec![],
            Self::Op { tensors, sizes, .. } | Self::Call { tensors, sizes, .. } => {
                tensors.iter_mut().chain(sizes).collect()
            }
            Self::Dim { tensor, .. } | Self::Written { call: tensor, .. } => vec![tensor],
            Self::Arithmetic(_, left, right) => vec![left, right],
        }
    }
}

/// A function. Its serialised form serves only the cache: as a key, or in an entry.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recording {
    pub name: String,
    pub arguments: Vec<Declared>,
    /// How many integers a call passes after the tensors. None is negative.
    pub size_arguments: usize,
    pub nodes: Vec<Node>,
    pub results: Vec<usize>,
    pub site: Site,
    pub sites: Vec<Site>,
    /// Places in another language's source, which stand for the sites from the node with this position on.
    pub places: Vec<(usize, Position)>,
    /// What a front end requires of the sizes.
    pub checks: Vec<SizeCheck>,
    /// The ops whose elements may be anything, and so need not be computed.
    pub undefined: Vec<usize>,
    /// Each tensor's type. Its sizes serve only to tell `?` from a number: the compiler relates them afresh.
    #[serde(skip)]
    types: Vec<Option<Tensor>>,
    /// The names that arguments have been declared with.
    #[serde(skip)]
    names: HashSet<String>,
    /// What makes the whole function fail.
    #[serde(skip)]
    error: Option<SourceError>,
}

/// A function with only what some results need.
#[allow(missing_docs)]
pub struct Extracted<T> {
    pub recording: Recording,
    /// The tag of each of its arguments.
    pub tags: Vec<T>,
    /// For each node of the whole, its position here.
    pub nodes: Vec<Option<usize>>,
}

impl Recording {
    /// An empty function.
    pub fn new(name: String, site: Site) -> Self {
        Self {
            name,
            arguments: vec![],
            size_arguments: 0,
            nodes: vec![],
            results: vec![],
            site,
            sites: vec![],
            places: vec![],
            checks: vec![],
            undefined: vec![],
            types: vec![],
            names: HashSet::new(),
            error: None,
        }
    }

    /// The type of a node that is a tensor.
    pub fn tensor(&self, node: usize) -> &Tensor {
        self.types[node].as_ref().expect("only a Tensor's node is asked for its type")
    }

    /// Whether any op has this node as an operand.
    pub fn uses(&self, node: usize) -> bool {
        self.nodes.iter().any(|user| user.tensors().contains(&node))
    }

    /// Declares the next argument, and gives its node.
    pub fn add_argument(&mut self, argument: Declared, site: Site) -> Checked<usize> {
        if let Some(name) = &argument.attributes.name
            && !self.names.insert(name.clone())
        {
            return Err(site.error(format!("there is already an argument named '{name}'")));
        }
        self.arguments.push(argument);
        self.add(Node::Argument(self.arguments.len() - 1), site)
    }

    /// Declares the next size argument, and gives its node.
    pub fn add_size_argument(&mut self, site: Site) -> Checked<usize> {
        self.size_arguments += 1;
        self.add(Node::SizeArgument(self.size_arguments - 1), site)
    }

    /// Checks `node`, and appends it.
    pub fn add(&mut self, node: Node, site: Site) -> Checked<usize> {
        check_values(self.nodes.len() + 1).map_err(|why| site.error(why))?;
        let ty = match &node {
            Node::Argument(position) => Some(self.arguments[*position].ty.clone()),
            Node::Op { kind, tensors, sizes } => {
                let tensors: Vec<_> = tensors.iter().map(|&tensor| self.tensor(tensor)).collect();
                let size = |(&node, symbol): (&usize, u32)| match self.nodes[node] {
                    Node::Number(number) => number.into(),
                    _ => Size::symbol(symbol),
                };
                let sizes: Vec<_> = sizes.iter().zip(TensorType::MAX_RANK as u32..).map(size).collect();
                Some(infer(kind, &tensors, &sizes).map_err(|why| site.error(why))?.result.ty())
            }
            Node::Call { kernel, tensors, .. } => Some(self.tensor(tensors[kernel.written[0]]).ty()),
            Node::Written { call, position } => {
                let Node::Call { kernel, tensors, .. } = &self.nodes[*call] else {
                    unreachable!("it refers to a call")
                };
                Some(self.tensor(tensors[kernel.written[*position]]).ty())
            }
            Node::SizeArgument(_) | Node::Number(_) | Node::Dim { .. } | Node::Arithmetic(..) => None,
        };
        self.types.push(ty.map(|ty| Tensor::new(&ty, |axis| Size::symbol(axis as u32))));
        self.nodes.push(node);
        self.sites.push(site);
        Ok(self.nodes.len() - 1)
    }

    /// Makes the whole function fail with `error`, unless it has an earlier one.
    pub fn fail(&mut self, error: &SourceError) {
        self.error.get_or_insert_with(|| error.clone());
    }

    /// The function that returns these nodes.
    pub fn returning(&self, results: Vec<usize>, site: Site) -> Checked<Self> {
        self.error.clone().map_or(Ok(()), Err)?;
        let mut donations = self.arguments.iter().filter_map(|argument| argument.attributes.donated_to);
        match donations.find(|&result| result >= results.len()) {
            Some(result) => {
                Err(site.error(format!("an argument is donated to result {result}, but there are {}", results.len())))
            }
            None => Ok(Self { results, ..self.clone() }),
        }
    }

    /// The ops that lead to none of `results` and to no other op.
    pub fn dead_ends(&self, results: &[usize]) -> Vec<usize> {
        let used: HashSet<_> = self.nodes.iter().flat_map(Node::tensors).chain(results).collect();
        let is_dead = |node: &usize| !used.contains(node);
        (0..self.nodes.len())
            .filter(|&node| matches!(self.nodes[node], Node::Op { .. } | Node::Call { .. }))
            .filter(is_dead)
            .collect()
    }

    /// The function that returns `results` and holds only what they need, given a tag for each argument. The
    /// arguments that it keeps are put in the order of their tags' `rank`.
    pub fn extract<T, R: Ord>(mut self, results: &[usize], tags: Vec<T>, rank: impl Fn(&T) -> R) -> Extracted<T> {
        let mut is_needed = vec![false; self.nodes.len()];
        let mut is_kept = vec![false; self.arguments.len()];
        results.iter().for_each(|&result| is_needed[result] = true);
        for (position, node) in self.nodes.iter_mut().enumerate().rev() {
            match node {
                _ if !is_needed[position] => {}
                Node::Argument(argument) => is_kept[*argument] = true,
                node => node.operands().into_iter().for_each(|operand| is_needed[*operand] = true),
            }
        }
        let mut kept: Vec<_> = tags.into_iter().enumerate().filter(|(argument, _)| is_kept[*argument]).collect();
        kept.sort_by_key(|(_, tag)| rank(tag));

        let mut function = Self { size_arguments: self.size_arguments, ..Self::new(self.name, self.site) };
        let mut new_argument = vec![0; is_kept.len()];
        let mut new_node = vec![0; is_needed.len()];
        for &(argument, _) in &kept {
            new_argument[argument] = function.arguments.len();
            function.arguments.push(self.arguments[argument].clone());
        }
        for (position, mut node) in self.nodes.into_iter().enumerate().filter(|(position, _)| is_needed[*position]) {
            match &mut node {
                Node::Argument(argument) => *argument = new_argument[*argument],
                node => node.operands().into_iter().for_each(|operand| *operand = new_node[*operand]),
            }
            new_node[position] = function.nodes.len();
            function.nodes.push(node);
            function.sites.push(self.sites[position]);
            function.types.push(self.types[position].take());
        }
        function.results = results.iter().map(|&result| new_node[result]).collect();
        let nodes = is_needed.into_iter().zip(new_node).map(|(is_needed, node)| is_needed.then_some(node)).collect();
        Extracted { recording: function, tags: kept.into_iter().map(|(_, tag)| tag).collect(), nodes }
    }

    /// Whether the two have the same arguments, results and ops from the same lines, whatever their constants hold.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_like = |pair: (&Node, &Node)| match pair {
            (
                Node::Op { kind: Kind::Constant { ty, .. }, .. },
                Node::Op { kind: Kind::Constant { ty: other, .. }, .. },
            ) => ty == other,
            (node, other) => node == other,
        };
        self.sites == other.sites
            && self.arguments == other.arguments
            && self.results == other.results
            && self.nodes.iter().zip(&other.nodes).all(is_like)
    }

    /// The same function with one more argument in place of each of these nodes.
    pub fn with_arguments(&self, nodes: &[usize]) -> Self {
        let mut function = self.clone();
        for &node in nodes {
            function.nodes[node] = Node::Argument(function.arguments.len());
            let ty = self.tensor(node).ty();
            function.arguments.push(Declared { ty, strides: None, attributes: Attributes::default() });
        }
        function
    }

    /// Donates each contiguous argument that is no weight to the first result which is made by overwriting it.
    pub fn donate_overwritten(&mut self) {
        for (position, &(mut node)) in self.results.iter().enumerate() {
            let mut is_overwritten = false;
            while let Node::Op { kind, tensors, .. } = &self.nodes[node]
                && (kind.overwrites() || matches!(kind, Kind::Reshape { .. }))
            {
                (node, is_overwritten) = (tensors[0], is_overwritten || kind.overwrites());
            }
            if let (Node::Argument(argument), true) = (&self.nodes[node], is_overwritten)
                && let Declared { strides: None, attributes, .. } = &mut self.arguments[*argument]
                && !attributes.bound
            {
                attributes.donated_to.get_or_insert(position);
            }
        }
    }

    /// A hash of all that tells it from another. Sites count, since a call's errors name them.
    pub fn digest(&self) -> Digest {
        digest(self)
    }

    /// What [`Recording::from_bytes`] reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        minicbor_serde::to_vec(self).expect("plain data always serialises")
    }

    /// A recording that this build wrote, with the same digest, unless it has a hand-written kernel or a long constant.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut recording: Self = minicbor_serde::from_slice(bytes).ok()?;
        let nodes = std::mem::take(&mut recording.nodes);
        let sites = std::mem::take(&mut recording.sites);
        for (node, site) in nodes.into_iter().zip(sites) {
            recording.add(node, site).ok()?;
        }
        Some(recording)
    }

    /// Where in the user's source a node was made.
    pub fn position(&self, node: usize) -> Position {
        match self.places.partition_point(|(first, _)| *first <= node) {
            0 => self.sites[node].position(),
            count => self.places[count - 1].1.clone(),
        }
    }
}

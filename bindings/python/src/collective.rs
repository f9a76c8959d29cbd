//! A collective call from Python, turned into something that needs no Python to run.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use symcoll::{Buffers, Collective, DType, ElementType, Op, Team};
use symcoll_core::{CallKind, OpKind, copied};

use crate::device::{Devices, Site};
use crate::errors::invalid;
use crate::kind::{Class, Kind};
use crate::view::{Bytes, View};

/// The arguments of `Team.collective`, as Python gives them.
pub struct Arguments<'a, 'py> {
    pub name: &'a str,
    pub input: Option<Bound<'py, PyAny>>,
    pub output: Option<Bound<'py, PyAny>>,
    pub op: Option<Bound<'py, PyAny>>,
    pub root: Option<Bound<'py, PyAny>>,
    pub counts: Option<Bound<'py, PyAny>>,
    /// What the caller had, if it converted its arrays or its operator. Ranks must agree on it.
    pub converted_from: Option<&'a str>,
    /// Whether the arrays are in use after this returns.
    pub is_background: bool,
}

pub struct Call {
    kind: CallKind,
    element: ElementType,
    op: Op,
    root: usize,
    counts: Vec<Vec<usize>>,
    /// `None` in place.
    input: Option<Bytes>,
    output: Bytes,
}

impl Call {
    /// The call, and the arrays that must outlive it. With no output it is in place.
    pub fn new(arguments: &Arguments, rank: usize) -> PyResult<(Self, [Option<View>; 2])> {
        let kind = arguments.name.parse().map_err(|_| invalid("there is no such collective"))?;
        let root = arguments.root.as_ref().map_or(Ok(0), |root| root.extract())?;
        let is_only_read = match kind {
            CallKind::Broadcast | CallKind::Scatter => rank == root,
            CallKind::Reduce | CallKind::Gather => rank != root,
            _ => false,
        };
        let view = |array| match View::anywhere(array)? {
            view if arguments.is_background && view.site.is_none() => view.pinned(array),
            view => Ok(view),
        };
        let (input, output) = match (&arguments.input, &arguments.output) {
            (Some(input), Some(output)) => (Some(view(input)?), Some(view(output)?.writable()?)),
            (Some(both), None) if is_only_read => (None, Some(view(both)?)),
            (Some(both), None) | (None, Some(both)) => (None, Some(view(both)?.writable()?)),
            (None, None) => (None, None),
        };
        input.iter().zip(&output).try_for_each(|(input, output)| input.check_same_kind(output))?;
        let element = output
            .as_ref()
            .map_or(Kind { element: DType::U8.into(), lanes: 1, class: Class::Number }, |view| {
                view.kind
            });

        let mut counts: Vec<Vec<usize>> =
            arguments.counts.as_ref().map_or(Ok(Vec::new()), |lists| lists.extract())?;
        counts.iter_mut().flatten().for_each(|count| *count = count.saturating_mul(element.lanes));
        let op = arguments.op.as_ref().map_or(Ok(Op::Sum), |op| operator(op, element))?;
        let bytes = |view: &Option<View>| view.as_ref().map(|view| view.bytes);
        let call = Self {
            kind,
            element: arguments.converted_from.map_or(element.element, |name| {
                ElementType::named(name.as_bytes(), element.element.dtype)
            }),
            op,
            root,
            counts,
            input: bytes(&input),
            output: bytes(&output).unwrap_or_default(),
        };
        Ok((call, [input, output]))
    }

    pub fn run(&self, team: &Team) -> symcoll::Result<()> {
        let call = |buffers: Buffers| team.collective(self.collective(), self.element, buffers);
        match self.buffers(team.rank(), team.size()) {
            (mut both, None) => call(Buffers::InPlace(both.as_mut())),
            (input, Some(mut output)) if input.overlaps(output) => {
                let copy = copied(input.as_ref()).map_err(|error| team.refuse(error))?;
                call(Buffers::Apart(&copy, output.as_mut()))
            }
            (input, Some(mut output)) => call(Buffers::Apart(input.as_ref(), output.as_mut())),
        }
    }

    pub fn enqueue(&self, team: &Devices, site: Site) -> symcoll::Result<()> {
        let (input, output) = self.buffers(team.rank(), team.size());
        let slice = |bytes| site.slice(bytes, self.element.dtype);
        let stream = site.stream(team).map_err(|error| team.refuse(error))?;
        team.collective_of(
            self.element,
            self.collective(),
            slice(input),
            output.map(slice),
            &stream,
        )
    }

    fn collective(&self) -> Collective<'_> {
        let (op, root) = (self.op, self.root);
        let list = |index: usize| self.counts.get(index).map_or(&[][..], Vec::as_slice);
        match self.kind {
            CallKind::Allreduce => Collective::Allreduce(op),
            CallKind::Broadcast => Collective::Broadcast { root },
            CallKind::Alltoall => Collective::Alltoall,
            CallKind::Alltoallv => Collective::Alltoallv { send: list(0), receive: list(1) },
            CallKind::Allgather => Collective::Allgather,
            CallKind::Allgatherv => Collective::Allgatherv(list(0)),
            CallKind::ReduceScatter => Collective::ReduceScatter(op),
            CallKind::ReduceScatterv => Collective::ReduceScatterv(op, list(0)),
            CallKind::Reduce => Collective::Reduce { op, root },
            CallKind::Gather => Collective::Gather { root },
            CallKind::Scatter => Collective::Scatter { root },
            CallKind::Scan => Collective::Scan(op),
            _ => Collective::Barrier,
        }
    }

    /// The input and the output, or one buffer for a call in place. Frameworks ask for that by
    /// passing one array, or a block of one, twice.
    fn buffers(&self, rank: usize, size: usize) -> (Bytes, Option<Bytes>) {
        let (Some(input), output) = (self.input, self.output) else { return (self.output, None) };
        let is_own_block = |block: Bytes, whole: Bytes| {
            let length = block.addresses().len();
            whole.part(rank * length, length) == Some(block)
                && whole.addresses().len() == size * length
        };
        match self.kind {
            CallKind::Allreduce | CallKind::Alltoall | CallKind::Scan if input == output => {
                (output, None)
            }
            CallKind::Allgather if is_own_block(input, output) => (output, None),
            CallKind::ReduceScatter if is_own_block(output, input) => (input, None),
            _ => (input, Some(output)),
        }
    }
}

/// An operator's name, or a number by which to scale a sum.
fn operator(op: &Bound<PyAny>, element: Kind) -> PyResult<Op> {
    let op = match op.extract::<&str>() {
        Ok(name) => {
            let kind = name.parse::<OpKind>().or_else(|_| name.trim().to_lowercase().parse());
            let unknown = || {
                invalid(format!(
                    "op must be sum, prod, min, max, avg, and, or, xor or a factor, not {name:?}"
                ))
            };
            kind.ok()
                .filter(|&kind| kind != OpKind::ScaledSum)
                .ok_or_else(unknown)?
                .with_factor(1.0)
        }
        Err(_) => Op::ScaledSum(op.extract()?),
    };
    match (element.class, op) {
        (Class::Number, _) | (Class::Complex, Op::Sum | Op::Avg | Op::ScaledSum(_)) => Ok(op),
        (Class::Bool, Op::Sum | Op::Max | Op::Or) => Ok(Op::Or),
        (Class::Bool, Op::Prod | Op::Min | Op::And) => Ok(Op::And),
        (Class::Bool, Op::Xor) => Ok(op),
        _ => {
            Err(PyTypeError::new_err(format!("{} is not defined for {element}", OpKind::from(op))))
        }
    }
}

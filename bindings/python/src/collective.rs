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
    pub kind: CallKind,
    pub input: Option<Bound<'py, PyAny>>,
    pub output: Option<Bound<'py, PyAny>>,
    pub op: Option<Bound<'py, PyAny>>,
    pub root: Option<Bound<'py, PyAny>>,
    pub counts: [Option<Bound<'py, PyAny>>; 2],
    /// What the caller had, if it converted its arrays or its operator. Ranks must agree on it.
    pub converted_from: Option<&'a str>,
}

pub struct Call {
    kind: CallKind,
    element: ElementType,
    op: Op,
    root: usize,
    counts: [Vec<usize>; 2],
    /// `None` in place.
    input: Option<Bytes>,
    output: Bytes,
}

impl Call {
    /// Converts the arguments, and leaves in `views` the input and the output, which must outlive the
    /// call. With no output it is in place.
    #[inline(always)]
    pub fn new(
        arguments: &Arguments,
        blocks: bool,
        rank: usize,
        views: &mut [Option<View>; 2],
    ) -> PyResult<Self> {
        let kind = arguments.kind;
        let root = arguments.root.as_ref().map_or(Ok(0), |root| root.extract())?;
        let is_only_read = match kind {
            CallKind::Broadcast | CallKind::Scatter => rank == root,
            CallKind::Reduce | CallKind::Gather => rank != root,
            _ => false,
        };
        let arrays = match (arguments.input.as_ref(), arguments.output.as_ref()) {
            (both, None) => [None, both],
            (input, output) => [input, output],
        };
        for (view, array) in views.iter_mut().zip(arrays) {
            let Some(array) = array else { continue };
            let view = view.insert(View::anywhere(array)?);
            if !blocks && view.site.is_none() {
                view.pin(array)?;
            }
        }
        let [input, output] = &*views;
        if let Some(output) = output
            && !(is_only_read && arguments.output.is_none())
        {
            output.check_writable()?;
        }
        input.iter().zip(output).try_for_each(|(input, output)| input.check_same_kind(output))?;
        let element = output
            .as_ref()
            .map_or(Kind { element: DType::U8.into(), lanes: 1, class: Class::Number }, |view| {
                view.kind
            });

        let mut counts = <[Vec<usize>; 2]>::default();
        for (list, given) in counts.iter_mut().zip(arguments.counts.iter().flatten()) {
            *list = given.extract()?;
            list.iter_mut().for_each(|count| *count = count.saturating_mul(element.lanes));
        }
        let op = arguments.op.as_ref().map_or(Ok(Op::Sum), operator)?;
        let bytes = |view: &Option<View>| view.as_ref().map(|view| view.bytes);
        let mut call = Self {
            kind,
            element: arguments.converted_from.map_or(element.element, |name| {
                ElementType::named(name.as_bytes(), element.element.dtype)
            }),
            op,
            root,
            counts,
            input: bytes(input),
            output: bytes(output).unwrap_or_default(),
        };
        if element.class != Class::Number && call.collective().op().is_some() {
            call.op = adapted(op, element)?;
        }
        Ok(call)
    }

    #[inline(always)]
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

    #[inline(always)]
    fn collective(&self) -> Collective<'_> {
        let (op, root) = (self.op, self.root);
        let list = |index: usize| self.counts[index].as_slice();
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
    #[inline(always)]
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
fn operator(op: &Bound<PyAny>) -> PyResult<Op> {
    Ok(match op.extract::<&str>() {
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
    })
}

/// The operator that has the meaning of `op` on the lanes of a boolean or complex element.
fn adapted(op: Op, element: Kind) -> PyResult<Op> {
    match (element.class, op) {
        (Class::Complex, Op::Sum | Op::Avg | Op::ScaledSum(_)) => Ok(op),
        (Class::Bool, Op::Sum | Op::Max | Op::Or) => Ok(Op::Or),
        (Class::Bool, Op::Prod | Op::Min | Op::And) => Ok(Op::And),
        (Class::Bool, Op::Xor) => Ok(op),
        _ => {
            Err(PyTypeError::new_err(format!("{} is not defined for {element}", OpKind::from(op))))
        }
    }
}

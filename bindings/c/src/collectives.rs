//! The collectives.

use std::ffi::{c_int, c_void};

use symcoll::{Buffers, Collective, DType, ElementType, Error, Result};

use crate::device::on_device;
use crate::enums::{self, symcoll_op_t, symcoll_type_t};
use crate::memory::{bytes_in, slice, slice_mut};
use crate::status::{guard, symcoll_status};
use crate::team::{Side, begin_call, refuse, symcoll_team};

/// A collective's arguments, as C gives them.
pub struct Arguments {
    pub input: *const c_void,
    pub output: *mut c_void,
    /// Elements in each rank's block, unless the collective has counts of its own.
    pub count: usize,
    /// The type, or why there is none.
    pub element: Result<ElementType>,
}

/// The caller vouches for each pointer.
impl Arguments {
    #[inline(always)]
    pub fn new(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: symcoll_type_t,
    ) -> Self {
        Self { input, output, count, element: enums::dtype(dtype).map(Into::into) }
    }
    /// Makes the call that `collective` describes, given the team's size.
    #[inline(always)]
    pub unsafe fn run<'a>(
        &self,
        side: Side,
        collective: impl FnOnce(usize) -> Result<Collective<'a>>,
    ) -> Result<()> {
        let (rank, size) = match &side {
            Side::Host(team) => (team.rank(), team.size()),
            Side::Device(team, _) => (team.rank(), team.size()),
        };
        let checked = collective(size).and_then(|collective| {
            let element = self.element.clone()?;
            Ok((collective, element, self.buffers(collective, element.dtype, rank, size)?))
        });
        // SAFETY: the caller vouches for the buffers, which are apart if there are two.
        unsafe {
            match side {
                Side::Host(team) => {
                    let (collective, element, ((first, bytes), output)) =
                        checked.map_err(|error| team.refuse(error))?;
                    let buffers = match output {
                        Some((output, length)) => Buffers::Apart(
                            slice("input", first, bytes)?,
                            slice_mut("output", output, length)?,
                        ),
                        None => Buffers::InPlace(slice_mut("buffer", first, bytes)?),
                    };
                    team.collective(collective, element, buffers)
                }
                Side::Device(team, stream) => {
                    let typed = checked.and_then(
                        |(collective, ElementType { dtype, .. }, (first, output))| {
                            let typed = |(start, bytes): Span| {
                                on_device("buffer", start.cast(), dtype, bytes / dtype.size())
                            };
                            Ok((collective, typed(first)?, output.map(typed).transpose()?))
                        },
                    );
                    let (collective, first, output) = typed.map_err(|error| team.refuse(error))?;
                    team.collective(collective, first, output, &stream)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn call<'a>(
        &self,
        team: Option<&symcoll_team>,
        stream: *mut c_void,
        collective: impl FnOnce(usize) -> Result<Collective<'a>>,
    ) -> symcoll_status {
        // SAFETY: the caller vouches for them all.
        guard(|| unsafe {
            let _call = begin_call(team)?;
            self.run(Side::of(team, stream).map_err(|error| refuse(team, error))?, collective)
        })
    }

    /// The input and the output, or else the one buffer that holds both.
    #[inline(always)]
    fn buffers(
        &self,
        collective: Collective,
        dtype: DType,
        rank: usize,
        size: usize,
    ) -> Result<(Span, Option<Span>)> {
        let needs = collective.needs(self.count, rank, size)?;
        let span = |name, start: *const c_void, count: Option<usize>| {
            bytes_in(name, start, count.unwrap_or(0), dtype.size())
                .map(|bytes| (start.cast_mut().cast::<u8>(), bytes))
        };
        let (input, output) =
            (span("input", self.input, needs.input)?, span("output", self.output, needs.output)?);
        let (shorter, longer) = if input.1 <= output.1 { (input, output) } else { (output, input) };
        let offset = shorter.0.addr().wrapping_sub(longer.0.addr());
        if shorter.1 == 0 || (offset >= longer.1 && offset.wrapping_neg() >= shorter.1) {
            return Ok((input, Some(output)));
        }
        if offset != needs.inner * dtype.size() {
            return Err(Error::invalid(format_args!(
                "{}: the input and the output overlap, but not as in place",
                collective.kind()
            )));
        }
        Ok((longer, None))
    }
}

/// Some bytes: where they start, and how many they are.
type Span = (*mut u8, usize);

/// Waits until every member has called this. What they put before it is then visible.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_barrier(
    team: Option<&symcoll_team>,
    stream: *mut c_void,
) -> symcoll_status {
    guard(|| {
        let _call = begin_call(team)?;
        // SAFETY: the caller vouches for the stream.
        match unsafe { Side::of(team, stream) }.map_err(|error| refuse(team, error))? {
            Side::Host(team) => team.barrier(),
            Side::Device(team, stream) => team.barrier(&stream),
        }
    })
}

/// Reduces every rank's `input`, element by element, into every rank's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_allreduce(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::Allreduce(enums::op(op)?))) }
}

/// An allreduce in which only the root gets the result. Other ranks' outputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_reduce(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    root: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments.call(team, stream, |_| {
            Ok(Collective::Reduce { op: enums::op(op)?, root: enums::rank(root)? })
        })
    }
}

/// Reduces the inputs of ranks 0 to j into the `output` of rank j.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_scan(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::Scan(enums::op(op)?))) }
}

/// Reduces block j of every rank's `input` into the `output` of rank j. A block has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_reduce_scatter(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::ReduceScatter(enums::op(op)?))) }
}

/// A reduce_scatter in which block j has `counts[j]` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_reduce_scatterv(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, 0, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments.call(team, stream, |size| {
            Ok(Collective::ReduceScatterv(enums::op(op)?, slice("counts", counts, size)?))
        })
    }
}

/// Copies the root's `input` to every rank's `output`. Other ranks' inputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_broadcast(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    root: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments.call(team, stream, |_| Ok(Collective::Broadcast { root: enums::rank(root)? }))
    }
}

/// Puts the `count` elements of rank j in block j of every rank's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_allgather(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::Allgather)) }
}

/// An allgather in which rank j has `counts[j]` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_allgatherv(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    dtype: symcoll_type_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, 0, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments
            .call(team, stream, |size| Ok(Collective::Allgatherv(slice("counts", counts, size)?)))
    }
}

/// An allgather in which only the root gets the result. Other ranks' outputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_gather(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    root: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::Gather { root: enums::rank(root)? })) }
}

/// Puts block j of the root's `input` in the `output` of rank j. Other ranks' inputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_scatter(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    root: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments.call(team, stream, |_| Ok(Collective::Scatter { root: enums::rank(root)? }))
    }
}

/// Sends block j of `input` to rank j, and puts what rank j sends in block j of `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_alltoall(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, count, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe { arguments.call(team, stream, |_| Ok(Collective::Alltoall)) }
}

/// An alltoall that sends `send[j]` elements to rank j, and receives `receive[j]` from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_alltoallv(
    team: Option<&symcoll_team>,
    input: *const c_void,
    output: *mut c_void,
    send: *const usize,
    receive: *const usize,
    dtype: symcoll_type_t,
    stream: *mut c_void,
) -> symcoll_status {
    let arguments = Arguments::new(input, output, 0, dtype);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        arguments.call(team, stream, |size| {
            Ok(Collective::Alltoallv {
                send: slice("counts", send, size)?,
                receive: slice("counts", receive, size)?,
            })
        })
    }
}

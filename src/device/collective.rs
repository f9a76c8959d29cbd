//! Collectives on a stream.

use std::ops::Range;

use symcoll_collectives::{Call, Lengths};
use symcoll_core::executor::Area;
use symcoll_core::{CallKind, Signature};
use symcoll_device::{Descriptors, MAX_RANKS, StreamInner};

use super::runner::LaunchArguments;
use super::team::Order;
use super::{DeviceSlice, DeviceTeam, Stream};
use crate::overlap::Overlap;
use crate::{Collective, DType, ElementType, Error, Op, Result};

impl DeviceTeam {
    /// Puts any collective on `stream`. It is in place with no `output`, if the two buffers are the
    /// same, or if the shorter is this rank's block of the longer. Any other overlap is an error.
    ///
    /// Buffers and results are as for the [`Team`](crate::Team) method of the same name, in symmetric
    /// or ordinary device memory. On a GPU the call can be captured in a graph, and only alltoallv
    /// waits for its peers on the host. On an NPU every call does, but none waits for the device.
    pub fn collective(
        &self,
        collective: Collective,
        input: DeviceSlice,
        output: Option<DeviceSlice>,
        stream: &Stream,
    ) -> Result<()> {
        self.collective_of(input.dtype().into(), collective, input, output, stream)
    }

    /// [`Self::collective`] on elements that hold a more specific type, which ranks must agree on.
    pub fn collective_of(
        &self,
        element: ElementType,
        collective: Collective,
        input: DeviceSlice,
        output: Option<DeviceSlice>,
        stream: &Stream,
    ) -> Result<()> {
        let ranges = [input.addresses(), output.map_or(0..0, DeviceSlice::addresses)];
        let overlap = Overlap::of(collective, input.dtype(), ranges, self.rank(), self.size());
        let (input, output) = match (&overlap, output) {
            (Overlap::InPlace, Some(output)) if output.dtype() == input.dtype() => {
                (std::cmp::max_by_key(input, output, |slice| slice.count()), None)
            }
            _ => (input, output),
        };
        let checked = match output {
            _ if element.dtype != input.dtype() => {
                Err(Error::Invalid(format!("the input holds {}, not {element}", input.dtype())))
            }
            Some(output) if output.dtype() != input.dtype() => Err(Error::Invalid(format!(
                "the input holds {}, and the output {}",
                input.dtype(),
                output.dtype()
            ))),
            _ if matches!(overlap, Overlap::Partial) => Err(Overlap::error(collective.kind())),
            Some(output) => Ok(Lengths::Apart(input.bytes(), output.bytes())),
            None => Ok(Lengths::InPlace(input.bytes())),
        };
        let call = checked
            .and_then(|lengths| Call::new(collective, element, lengths, self.rank(), self.size()));
        let call = call.map_err(|error| self.refuse(error))?;
        let part = |whole: DeviceSlice<'_>, bytes: &Range<usize>| -> Result<Range<u64>> {
            Ok(whole.cast(DType::U8)?.slice(bytes.clone())?.addresses())
        };
        let buffers = [
            part(input, &call.extents.input)?,
            part(output.unwrap_or(input), &call.extents.output)?,
        ];
        self.enqueue(&call, buffers, stream)
    }

    /// Reduces every rank's `input` into every rank's `output`.
    pub fn allreduce(
        &self,
        input: DeviceSlice,
        output: DeviceSlice,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        self.collective(Collective::Allreduce(op), input, Some(output), stream)
    }

    /// [`Self::allreduce`], with the result replacing the input.
    pub fn allreduce_in_place(&self, buffer: DeviceSlice, op: Op, stream: &Stream) -> Result<()> {
        self.collective(Collective::Allreduce(op), buffer, None, stream)
    }

    /// Holds `stream` until every member's has got this far. What they put before is then visible.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.meet(CallKind::Barrier, stream)
    }

    /// As [`Team::refuse`](crate::Team::refuse).
    /// It goes on a stream of the team's own, since it has no result that other work could read.
    pub fn refuse(&self, error: Error) -> Error {
        self.meet(CallKind::Refused, &self.own_stream).err().unwrap_or(error)
    }

    fn meet(&self, kind: CallKind, stream: &Stream) -> Result<()> {
        let mut call = Call::new(
            Collective::Barrier,
            DType::U8,
            Lengths::InPlace(0),
            self.rank(),
            self.size(),
        )?;
        call.signature = Signature::new(kind);
        self.enqueue(&call, [0..0, 0..0], stream)
    }

    fn enqueue(&self, call: &Call, buffers: [Range<u64>; 2], stream: &Stream) -> Result<()> {
        match self.admit(stream) {
            Err(error @ Error::Invalid(_)) => return Err(self.refuse(error)),
            admitted => admitted?,
        }
        let Order { host, calls, last_stream, .. } = &mut *self.begin_call()?;
        *calls += 1;
        let descriptors = &|areas: &[Area]| self.descriptors(areas, &buffers);
        let turn = LaunchArguments {
            call,
            number: *calls,
            buffers: buffers.clone(),
            host,
            descriptors,
            stream,
        };
        self.or_abort(follow(last_stream, stream).and_then(|()| self.runner.collective(&turn)))
    }

    /// Where each rank has the offered `areas` mapped, if they are symmetric.
    fn descriptors(&self, areas: &[Area], buffers: &[Range<u64>; 2]) -> Option<Descriptors> {
        // This is no address, but is not "no offer" either.
        let mut descriptors = [[16; MAX_RANKS]; 2];
        for area in
            areas.iter().map(|&area| area as usize).filter(|&area| !buffers[area].is_empty())
        {
            descriptors[area] = self.segments.seen_at(self.rank(), buffers[area].clone())?;
        }
        Some(descriptors)
    }
}

/// The staging memory can be in one call at a time. A capture runs nothing, and so takes no turn.
fn follow(last: &mut Option<Stream>, stream: &Stream) -> Result<()> {
    if last.as_ref().is_some_and(|last| last.raw() == stream.raw())
        || stream.device().is_capturing(stream)?
    {
        return Ok(());
    }
    last.replace(stream.clone()).map_or(Ok(()), |last| stream.follow(&last))
}

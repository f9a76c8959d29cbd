//! Every collective, on a backend that has only the [`OneSided`] primitives.
//!
//! Each rank's copy of one allocation holds, for every sender: a counter of the calls that it has
//! posted; for each entry of its call queue, a stage counter, a header and an eager buffer; and its
//! slots. A header is a call's signature followed by its metadata.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use symcoll_core::executor::{
    Area, Buffers, Combine, Executor, Extents, POSTED, Place, Put, QUEUE_DEPTH, RUN_AHEAD, SLOTS,
    Stage, chunk_capacity,
};
use symcoll_core::{
    CallKind, Cause, Cmp, Condition, DType, ElementType, Halted, OneSided, Op, Remote, Result,
    Signal, Signature, Simd,
};
use symcoll_kernels::{Kernel, Processor};

use crate::select::Table;
use crate::{Call, Collective, Lengths};

const WORD: usize = size_of::<u64>();

/// One rank's collectives on a backend `B`.
pub struct Composed<B: OneSided> {
    backend: B,
    memory: B::Memory,
    rank: usize,
    size: usize,
    /// The number of the latest call.
    call: u64,
    /// Every rank has posted the calls up to this one, and with the same signatures.
    agreed: Cell<u64>,
}

impl<B: OneSided> Composed<B> {
    /// Sets up rank `rank` of `size`. `allocate` returns so many zeroed bytes of symmetric memory.
    pub fn new(
        backend: B,
        rank: usize,
        size: usize,
        allocate: impl FnOnce(usize) -> Result<B::Memory>,
    ) -> Result<Self> {
        Ok(Self {
            memory: allocate(Layout(size).inbox(size))?,
            backend,
            rank,
            size,
            call: 0,
            agreed: Cell::new(0),
        })
    }

    /// Makes a collective call, with the arguments of `Team::collective`.
    pub fn call(
        &mut self,
        collective: Collective,
        element: ElementType,
        buffers: Buffers,
    ) -> Result<()> {
        let checked = Call::new(collective, element, Lengths::from(&buffers), self.rank, self.size);
        self.compare_up_to((self.call + 1).saturating_sub(RUN_AHEAD as u64))?;
        self.call += 1;
        // A refused call is posted too, or peers would pair their call with this rank's next one.
        let signature =
            checked.as_ref().map_or(Signature::new(CallKind::Refused), |call| call.signature);
        let (extents, reduction) = checked
            .as_ref()
            .map(|call| (call.extents.clone(), call.reduction()))
            .unwrap_or_default();
        let header = Some(signature.0.into());
        let mut executor =
            InCall { team: self, buffers, extents, reduction, header, outcome: Ok(()) };
        let Ok(call) = checked else {
            executor.signal(POSTED);
            return executor.outcome.and(checked.map(drop));
        };
        // One-shot moves `size` times the bytes of two-shot, which takes one more sync.
        let (size, chunk) = (executor.size(), chunk_capacity(executor.size()));
        let _ = crate::run(
            &mut executor,
            &call,
            Table::with_sync_cost(chunk, chunk, None, size).plan(&call),
        );
        executor.outcome
    }

    /// Waits until every rank has posted this rank's calls, and compares their signatures.
    pub fn verify_calls(&self) -> Result<()> {
        self.compare_up_to(self.call)
    }

    fn compare_up_to(&self, last: u64) -> Result<()> {
        let mut calls = self.agreed.get() + 1..=last;
        calls.try_for_each(|call| self.compare(0..self.size, call).map(|()| self.agreed.set(call)))
    }

    fn at(&self, offset: usize) -> Remote<'_, B::Memory> {
        Remote { memory: &self.memory, offset }
    }

    /// Waits until `ranks` have posted `call`, and fails the team unless it is the same as this
    /// rank's.
    fn compare(&self, ranks: Range<usize>, call: u64) -> Result<()> {
        self.backend.wait_until_all(&self.memory, &at_least(ranks.clone(), call))?;
        let signature = |rank| self.header(rank, call, 0).map(Signature);
        let own = signature(self.rank)?;
        for rank in ranks {
            let theirs = signature(rank)?;
            if theirs != own {
                return Err(self.backend.fail(Cause::mismatch((self.rank, own), (rank, theirs))));
            }
        }
        Ok(())
    }

    fn header<const N: usize>(&self, sender: usize, call: u64, word: usize) -> Result<[u64; N]> {
        let (mut words, offset) = ([0; N], Layout(self.size).entry(sender, call) + word * WORD);
        self.backend.get(cast_slice_mut(&mut words), self.at(offset), self.rank).map(|()| words)
    }
}

fn at_least(elements: Range<usize>, value: u64) -> Condition<'static, u64> {
    Condition { elements, excluded: &[], cmp: Cmp::Ge, operand: value.into() }
}

/// Positions in the allocation of a team of this size.
#[derive(Clone, Copy)]
struct Layout(usize);

impl Layout {
    /// The index of the word that holds the stage of `sender`. Word `sender` counts its calls.
    fn stage(self, sender: usize, call: u64) -> usize {
        (1 + call as usize % QUEUE_DEPTH) * self.0 + sender
    }

    fn header_bytes(self) -> usize {
        size_of::<Signature>() + (self.0 + 2) * WORD
    }

    /// The offset of the slots of `sender`, which its entries follow.
    fn inbox(self, sender: usize) -> usize {
        let bytes =
            QUEUE_DEPTH * self.header_bytes() + (SLOTS + QUEUE_DEPTH) * chunk_capacity(self.0);
        (1 + QUEUE_DEPTH) * self.0 * WORD + sender * bytes
    }

    fn entry(self, sender: usize, call: u64) -> usize {
        let (chunk, index) = (chunk_capacity(self.0), call as usize % QUEUE_DEPTH);
        self.inbox(sender) + SLOTS * chunk + index * (self.header_bytes() + chunk)
    }
}

/// The executor of one call.
struct InCall<'a, B: OneSided> {
    team: &'a Composed<B>,
    buffers: Buffers<'a>,
    extents: Extents,
    reduction: Option<(DType, Op)>,
    /// The header, until it goes out with the first signal.
    header: Option<Vec<u64>>,
    /// After the first error, primitives do nothing.
    outcome: Result<()>,
}

impl<B: OneSided> InCall<'_, B> {
    fn attempt<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R, Halted> {
        self.outcome.clone().and_then(|()| work(self)).map_err(|error| {
            self.outcome = Err(error);
            Halted
        })
    }

    fn inbox(&self, Place { rank, area, offset }: Place) -> Remote<'_, B::Memory> {
        let layout = Layout(self.size());
        let eager = layout.entry(rank, self.team.call) + layout.header_bytes();
        self.team.at(offset + if area == Area::Eager { eager } else { layout.inbox(rank) })
    }

    fn read(&self, place: Place, length: usize) -> Result<Vec<u8>> {
        let input: &[u8] = match &self.buffers {
            Buffers::Apart(input, _) => input,
            Buffers::InPlace(both) => both,
        };
        if place.area == Area::Input {
            return Ok(input[self.extents.input.start + place.offset..][..length].into());
        }
        let mut bytes = vec![0; length];
        self.team.backend.get(&mut bytes, self.inbox(place), self.rank()).map(|()| bytes)
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        if place.area != Area::Output {
            return self.team.backend.put(self.inbox(place), bytes, self.rank());
        }
        let (Buffers::Apart(_, output) | Buffers::InPlace(output)) = &mut self.buffers;
        output[self.extents.output.start + place.offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn stages(&self, ranks: &Range<usize>, stage: Stage) -> Condition<'static, u64> {
        let first = Layout(self.size()).stage(ranks.start, self.team.call);
        at_least(first..first + ranks.len(), stage.into())
    }
}

impl<B: OneSided> Executor for InCall<'_, B> {
    fn rank(&self) -> usize {
        self.team.rank
    }

    fn size(&self) -> usize {
        self.team.size
    }

    fn reduce_copy(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        let _ = self.attempt(|this| {
            let inputs = sources.into_iter().map(|place| this.read(place, bytes));
            let kernel = this.reduction.map_or(Kernel::COPY, |(dtype, op)| Kernel::new(dtype, op));
            let results = kernel.apply(
                Processor::detect(Simd::Avx512),
                how,
                &inputs.collect::<Result<Vec<_>>>()?,
            );
            targets
                .into_iter()
                .zip(results.iter().cycle())
                .try_for_each(|(place, result)| this.write(place, result))
        });
    }

    fn put(&mut self, puts: impl IntoIterator<Item = Put>) {
        for Put { source, target, bytes, ranks } in puts {
            let _ = self.attempt(|this| {
                let (bytes, mut peers) =
                    (this.read(source, bytes)?, ranks.filter(|&rank| rank != this.rank()));
                peers.try_for_each(|rank| this.team.backend.put(this.inbox(target), &bytes, rank))
            });
        }
    }

    fn put_signal(
        &mut self,
        puts: impl IntoIterator<Item = Put>,
        ranks: Range<usize>,
        stage: Stage,
    ) {
        self.put(puts);
        let (team @ &Composed { ref backend, rank, size, call, .. }, header) =
            (self.team, self.header.take());
        let data = (
            team.at(Layout(size).entry(rank, call)),
            cast_slice(header.as_deref().unwrap_or_default()),
        );
        let set = |word: usize, value: u64| (team.at(word * WORD), Signal::Set(value));
        let _ = self.attempt(|_| {
            backend.put_signal(
                data,
                set(Layout(size).stage(rank, call), stage.into()),
                ranks.clone(),
            )?;
            // The stage counter holds an earlier call's value until a peer has seen this.
            header
                .iter()
                .try_for_each(|_| backend.put_signal((data.0, &[]), set(rank, call), ranks.clone()))
        });
    }

    fn wait_until_all(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        let (team, condition) = (self.team, self.stages(&ranks, stage));
        self.attempt(|_| {
            match ranks.len() == team.size {
                true => team.verify_calls()?,
                false => team.compare(ranks, team.call)?,
            }
            team.backend.wait_until_all(&team.memory, &condition)
        })
    }

    fn set_metadata(&mut self, numbers: impl Iterator<Item = usize>) {
        self.header.get_or_insert_default().extend(numbers.map(|number| number as u64));
    }

    fn metadata(&mut self, rank: usize, index: usize) -> Result<usize, Halted> {
        let word = size_of::<Signature>() / WORD + index;
        self.attempt(|this| this.team.header(rank, this.team.call, word))
            .map(|[number]| number as usize)
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.outcome = Err(self.team.backend.fail(cause));
        Halted
    }
}

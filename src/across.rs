//! Makes a collective call on a team that spans hosts.

use symcoll_collectives::across::{self, Sizes, Step, Tiers};
use symcoll_collectives::select::Table;
use symcoll_collectives::{Call, Lengths};
use symcoll_core::pieces::{Piece, SCRATCH};
use symcoll_core::{CallKind, Halted, Signature, lock, zeroed};
use symcoll_cpu::{Abroad, Engine, Group, Workbench};

use crate::{Buffers, Cause, Collective, DType, Op, Result, Team};

impl Team {
    #[cold]
    pub(crate) fn call_across(
        &self,
        call: &Call,
        buffers: Buffers,
        signature: Signature,
    ) -> Result<()> {
        match call.collective {
            Collective::Barrier => self.quiet()?,
            Collective::Alltoallv { send, receive } => self.compare_counts(call, send, receive)?,
            _ => {}
        }
        let group = &*self.group;
        self.check()?;
        self.with_engine(|engine| {
            // Start-up allocated one, so only a call that overlaps another team's can be short of memory.
            let spare = lock(&group.job().scratch).pop();
            let mut scratch = spare
                .map_or_else(|| zeroed(SCRATCH), Ok)
                .inspect_err(|error| self.abort(&error.to_string()))?;
            let op = call.collective.op().unwrap_or(Op::Sum);
            let bench = engine.workbench(call.dtype, op, (buffers, &call.extents), &mut scratch);
            let outcome = group
                .check()
                .and_then(|()| group.abroad().zip(group.hosts()).ok_or(Halted))
                .and_then(|(abroad, hosts)| {
                    abroad.begin(signature);
                    let mut tiers = Taker {
                        group,
                        abroad,
                        engine,
                        table: self.table,
                        bench,
                        signature,
                        in_place: call.in_place,
                    };
                    across::run(&mut tiers, hosts, group.rank(), call, Sizes::REAL)
                        .and_then(|()| abroad.flush(group))
                });
            lock(&group.job().scratch).push(scratch);
            outcome.map_err(|halted| group.error(halted))
        })
    }

    /// No host sees all of an alltoallv's counts, so they are traded first, as a call of their own.
    fn compare_counts(&self, call: &Call, send: &[usize], receive: &[usize]) -> Result<()> {
        let mut sent = vec![0usize; send.len()];
        let buffers =
            Buffers::Apart(bytemuck::cast_slice(send), bytemuck::cast_slice_mut(&mut sent));
        self.call(Collective::Alltoall, DType::U8.into(), buffers, Some(call.signature))?;
        if let Some(from) = (0..sent.len()).find(|&from| sent[from] != receive[from]) {
            let cause =
                Cause::uneven_pair(call.dtype, (from, sent[from]), (self.rank(), receive[from]));
            self.group.fail(<&str>::from(CallKind::Alltoallv).into(), cause);
        }
        Ok(())
    }
}

/// Takes the steps of one call, as they come.
struct Taker<'a> {
    group: &'a Group,
    abroad: &'a dyn Abroad,
    engine: &'a mut Engine,
    table: Table,
    bench: Workbench<'a>,
    signature: Signature,
    in_place: bool,
}

impl Tiers for Taker<'_> {
    fn within(
        &mut self,
        collective: Collective,
        dtype: DType,
        input: Piece,
        output: Piece,
    ) -> Step {
        let (group, lengths) = (self.group, Lengths::Apart(input.bytes, output.bytes));
        // Nobody takes the network's frames further while this rank waits for its neighbours.
        self.abroad.flush(group)?;
        let call = Call::new(collective, dtype, lengths, group.seat(), group.seats()).map_err(
            |error| {
                group.fail(
                    "a collective".into(),
                    Cause::Aborted { rank: group.rank(), reason: error.to_string() },
                )
            },
        )?;
        let plan = self.table.plan(&Call { in_place: self.in_place, ..call.clone() });
        let (reduction, output) =
            (collective.op().map(|op| (dtype, op)), output.part(call.extents.output.clone()));
        let buffers = (&self.bench, input.part(call.extents.input.clone()), output);
        self.engine
            .run_part(self.signature, reduction, buffers, |steps| {
                symcoll_collectives::run(steps, &call, plan)
            })
            .map(drop)
    }

    fn send(&mut self, rank: usize, pieces: &[Piece]) -> Step {
        let bytes = pieces.iter().map(|piece| piece.bytes).sum();
        self.abroad.send(self.group, rank, bytes, &mut |message| self.bench.pack(pieces, message))
    }

    fn receive(&mut self, rank: usize, pieces: &[Piece]) -> Step {
        self.abroad.receive(self.group, rank, &mut |message| self.bench.unpack(message, pieces))
    }

    fn receive_folded(&mut self, rank: usize, own: Piece, target: Piece) -> Step {
        self.abroad
            .receive(self.group, rank, &mut |message| self.bench.fold_in(own, message, target))
    }

    fn copy(&mut self, source: Piece, target: Piece) {
        self.bench.copy(source, target);
    }

    fn admit(&mut self, source: Piece, target: Piece) {
        self.bench.admit(source, target);
    }

    fn fold(&mut self, left: Piece, right: Piece, target: Piece) {
        self.bench.fold(left, right, target);
    }

    fn finish(&mut self, source: Piece, target: Piece, inputs: usize) {
        self.bench.finish(source, target, inputs);
    }
}

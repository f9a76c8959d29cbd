//! A rank's buffers during a collective across hosts, and the work that it does on them alone.

use symcoll_core::pieces::{Piece, Store};
use symcoll_core::steps::{Buffers, Combine, Extents};
use symcoll_core::{DType, Op};
use symcoll_kernels::{Kernel, Pass, Processor, Target, admit, finish};

use super::Region;

/// Two pieces in one operation are equal or apart. An input is never written.
pub struct Workbench<'a> {
    stores: [Region<'a>; 3],
    processor: Processor,
    dtype: DType,
    op: Op,
}

impl<'a> Workbench<'a> {
    pub(crate) fn new(
        processor: Processor,
        (dtype, op): (DType, Op),
        buffers: (Buffers<'a>, &Extents),
        scratch: &'a mut [u8],
    ) -> Self {
        let (input, output) = Region::of(buffers);
        Self { stores: [input, output, Region::writable(scratch)], processor, dtype, op }
    }

    pub(crate) fn source(&self, piece: Piece) -> Region<'a> {
        self.stores[piece.store as usize].part(piece.start, piece.bytes)
    }

    pub(crate) fn target(&self, piece: Piece) -> Region<'a> {
        assert!(piece.store != Store::Input);
        self.source(piece)
    }

    /// Copies, unless both are the same bytes.
    pub fn copy(&self, source: Piece, target: Piece) {
        let (source, target) = (self.source(source), self.target(target));
        if source.start() != target.start() {
            target.copy_from(source);
        }
    }

    /// Fills `message` with `pieces`, one after another.
    pub fn pack(&self, pieces: &[Piece], mut message: &mut [u8]) {
        for &piece in pieces {
            Region::writable(message.split_off_mut(..piece.bytes).unwrap_or_default())
                .copy_from(self.source(piece));
        }
    }

    /// The reverse of [`Self::pack`].
    pub fn unpack(&self, mut message: &[u8], pieces: &[Piece]) {
        for &piece in pieces {
            self.target(piece)
                .copy_from(Region::readable(message.split_off(..piece.bytes).unwrap_or_default()));
        }
    }

    /// Combines two partial results.
    pub fn fold(&self, left: Piece, right: Piece, target: Piece) {
        self.combine([self.source(left), self.source(right)], target);
    }

    /// Combines a partial result with one that has come from another host.
    pub fn fold_in(&self, own: Piece, message: &[u8], target: Piece) {
        self.combine([self.source(own), Region::readable(message)], target);
    }

    /// Turns inputs into accumulators.
    pub fn admit(&self, source: Piece, target: Piece) {
        let count = source.bytes / self.dtype.size();
        let target = self.target(target).part(0, source.bytes * self.op.accumulator(self.dtype).1);
        // SAFETY: both regions hold `count` elements.
        unsafe {
            admit(
                self.processor,
                (self.dtype, self.op),
                self.source(source).start(),
                target.start(),
                count,
            )
        }
    }

    /// Turns the accumulated total of so many `inputs` into results.
    pub fn finish(&self, source: Piece, target: Piece, inputs: usize) {
        let (_, width) = self.op.accumulator(self.dtype);
        if self.op != Op::Avg && width == 1 {
            return self.copy(source, target);
        }
        let count = target.bytes / self.dtype.size();
        let source = self.source(source).part(0, target.bytes * width);
        // SAFETY: both regions hold `count` elements.
        unsafe {
            finish(
                self.processor,
                (self.dtype, self.op),
                inputs,
                source.start(),
                self.target(target).start(),
                count,
            )
        }
    }

    fn combine(&self, sources: [Region; 2], target: Piece) {
        let sources = sources.map(|source| source.part(0, target.bytes).start().cast_const());
        let targets = [Target { address: self.target(target).start(), streaming: false }];
        let pass = Pass {
            how: Combine::Reduce,
            sources: &sources,
            targets: &targets,
            echoes: &[],
            start: 0,
            end: target.bytes,
        };
        // SAFETY: every region holds the target's bytes.
        unsafe {
            Kernel::new(self.op.accumulator(self.dtype).0, self.op.partial())
                .run(self.processor, &pass)
        }
    }
}

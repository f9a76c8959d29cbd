//! A model of one rank's memory, in which each cell holds a digest of how its value came about.

use std::hash::{DefaultHasher, Hash, Hasher};

use symcoll_core::pieces::{Piece, SCRATCH, Store};
use symcoll_core::steps::Extents;

/// Bytes in a cell: those of the narrowest element that is checked.
pub const CELL: usize = 2;

/// Zero is what was never written.
pub type Cell = u64;

pub fn digest(value: impl Hash) -> Cell {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The input of `rank`, at a byte.
pub fn input(rank: usize, offset: usize) -> Cell {
    (rank as u64 + 1) << 40 | offset as u64
}

/// Like floating-point addition, it commutes and is not associative.
pub fn fold(left: Cell, right: Cell) -> Cell {
    digest((left.min(right), left.max(right)))
}

/// The accumulator, of `width` cells, for one cell of input.
pub fn admit(cell: Cell, width: usize) -> impl Iterator<Item = Cell> {
    (0..width).map(move |part| if width == 1 { cell } else { digest((cell, part)) })
}

/// The result for the accumulated `total` of so many `inputs`.
pub fn finish(total: &[Cell], inputs: usize) -> Cell {
    digest((total, inputs))
}

pub struct Memory {
    extents: Extents,
    in_place: bool,
    /// By store. In place, the input's serves as the output's too.
    cells: [Vec<Cell>; 3],
}

impl Memory {
    pub fn new(rank: usize, extents: &Extents, in_place: bool) -> Self {
        let own = (0..extents.input.len()).step_by(CELL).map(|offset| input(rank, offset));
        let cells = std::iter::repeat_n(0, extents.input.start / CELL).chain(own).collect();
        Self { extents: extents.clone(), in_place, cells: [cells, Vec::new(), Vec::new()] }
    }

    pub fn read(&mut self, piece: Piece) -> Result<Vec<Cell>, String> {
        self.locate(piece).map(|cells| cells.to_vec())
    }

    pub fn write(&mut self, piece: Piece, cells: &[Cell]) -> Result<(), String> {
        if piece.store == Store::Input || cells.len() * CELL != piece.bytes {
            return Err(format!("writes {} bytes to {piece:?}", cells.len() * CELL));
        }
        self.locate(piece).map(|target| target.copy_from_slice(cells))
    }

    fn locate(&mut self, piece: Piece) -> Result<&mut [Cell], String> {
        let (store, extent) = match piece.store {
            Store::Input => (Store::Input, self.extents.input.clone()),
            Store::Output => (
                if self.in_place { Store::Input } else { Store::Output },
                self.extents.output.clone(),
            ),
            Store::Scratch => (Store::Scratch, 0..SCRATCH),
        };
        if piece.start + piece.bytes > extent.len() {
            return Err(format!("overruns {piece:?}"));
        }
        let (cells, start) = (&mut self.cells[store as usize], (extent.start + piece.start) / CELL);
        let end = start + piece.bytes / CELL;
        cells.resize(cells.len().max(end), 0);
        Ok(&mut cells[start..end])
    }
}

//! Reductions that stay on the device. The runtime combines two operands at a time, both in this
//! rank's memory, so each source is fetched, widened and reduced into a running total in rank
//! order.

use symcoll_core::executor::{Combine, LINE};
use symcoll_core::{DType, Op, Result};
use symcoll_device::{Allocation, Device};

use crate::Npu;
use crate::api::*;
use crate::operators::{Operator, Vector, Workspace, data_type};
use crate::queue::{DevicePointer, Queue};

/// The types that can be reduced here.
pub(crate) const TYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::I32];

/// Elements that are reduced at a time.
const CHUNK: usize = 2 << 20;

/// The parts of the scratch memory. Each holds a chunk of accumulators.
#[derive(Clone, Copy)]
enum Part {
    Total,
    Operand,
    Narrow,
    Scalar,
}

const PART_BYTES: usize = CHUNK * size_of::<f32>() + 8 * LINE;

/// One reducing step of an algorithm.
#[derive(Clone)]
pub(crate) struct Pass {
    pub dtype: DType,
    pub op: Op,
    pub how: Combine,
    pub sources: Vec<DevicePointer>,
    pub targets: Vec<DevicePointer>,
    pub bytes: usize,
}

impl Pass {
    /// The same pass in parts of up to `bytes`.
    pub fn chunks(&self, bytes: usize) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(bytes).map(move |start| {
            let moved = |pointers: &[DevicePointer]| {
                Vec::from_iter(pointers.iter().map(|pointer| pointer.skip(start)))
            };
            let (sources, targets) = (moved(&self.sources), moved(&self.targets));
            Self { sources, targets, bytes: bytes.min(self.bytes - start), ..*self }
        })
    }
}

pub(crate) struct Reducer {
    scratch: Allocation,
    workspace: Workspace,
}

impl Reducer {
    pub fn new(npu: &'static Npu) -> Result<Self> {
        let scratch = npu.allocate(Part::Scalar as usize * PART_BYTES + LINE)?;
        Ok(Self { scratch, workspace: Workspace::new(npu) })
    }

    pub fn run(&mut self, queue: &Queue, pass: &Pass) -> Result<()> {
        let (scratch, workspace) = (self.scratch.address(), &mut self.workspace);
        pass.chunks(CHUNK * pass.dtype.size())
            .try_for_each(|pass| Chunk { queue, scratch, workspace, pass }.run())
    }
}

struct Chunk<'a> {
    queue: &'a Queue<'a>,
    scratch: u64,
    workspace: &'a mut Workspace,
    pass: Pass,
}

impl Chunk<'_> {
    fn run(mut self) -> Result<()> {
        let total = self.choose_total();
        let Pass { how, sources, targets, .. } = self.pass.clone();
        for (index, &source) in sources.iter().enumerate() {
            if index == 0 {
                self.load(source, total)?;
            } else if source.is_own && self.is_plain() {
                self.accumulate(total, Vector { address: source.address, ..total })?;
            } else {
                let operand = self.part(Part::Operand);
                self.load(source, operand).and_then(|()| self.accumulate(total, operand))?;
            }
            if how == Combine::Prefix {
                self.store(total, index + 1, &targets[index..=index])?;
            }
        }
        if how == Combine::Prefix { Ok(()) } else { self.store(total, sources.len(), &targets) }
    }

    /// Whether it needs no operator, and so can work on memory of any alignment.
    fn is_plain(&self) -> bool {
        !self.is_narrow() && matches!(self.pass.op, Op::Sum | Op::Min | Op::Max)
    }

    fn is_narrow(&self) -> bool {
        self.pass.dtype.size() < size_of::<f32>()
    }

    /// A target serves as the total, unless that would overwrite a source before it is read.
    fn choose_total(&mut self) -> Vector {
        let (scratch, may_use) =
            (self.part(Part::Total), self.is_plain() && self.pass.how == Combine::Reduce);
        let Pass { sources, targets, .. } = &mut self.pass;
        let Some(home) = targets.iter().find(|target| may_use && target.is_own) else {
            return scratch;
        };
        // The first two sources commute exactly.
        if sources.get(1) == Some(home) {
            sources.swap(0, 1);
        }
        if sources[1..].contains(home) {
            scratch
        } else {
            Vector { address: home.address, ..scratch }
        }
    }

    /// Fetches `source` into `wide`, in the accumulator's type, and applies a scaled sum's factor.
    fn load(&mut self, source: DevicePointer, wide: Vector) -> Result<()> {
        if self.is_narrow() {
            let narrow = self.part(Part::Narrow);
            self.queue.copy(narrow.address, source.address, self.pass.bytes)?;
            self.workspace.run(self.queue, Operator::Cast, wide, narrow)?;
        } else {
            self.queue.copy(wide.address, source.address, self.pass.bytes)?;
        }
        match self.pass.op {
            Op::ScaledSum(factor) => self.with_scalar(Operator::Multiply, wide, factor),
            _ => Ok(()),
        }
    }

    fn accumulate(&mut self, total: Vector, operand: Vector) -> Result<()> {
        let mut operator = |operator| self.workspace.run(self.queue, operator, total, operand);
        let kind = match self.pass.op {
            Op::Sum | Op::Avg | Op::ScaledSum(_) => ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM,
            Op::Min => ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN,
            Op::Max => ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX,
            Op::Prod => return operator(Operator::Multiply),
            Op::And => return operator(Operator::And),
            Op::Or => return operator(Operator::Or),
            Op::Xor => return operator(Operator::Xor),
        };
        let bytes = (total.count * total.dtype.size()) as u64;
        self.queue.reduce(kind, data_type(total.dtype), total.address, operand.address, bytes)
    }

    /// Divides an average's `total` by `inputs`, narrows it to the element type, and copies it to
    /// `targets`.
    fn store(&mut self, total: Vector, inputs: usize, targets: &[DevicePointer]) -> Result<()> {
        let mut result = total;
        if self.pass.op == Op::Avg {
            if self.pass.how == Combine::Prefix {
                result = self.part(Part::Operand);
                self.queue.copy(result.address, total.address, total.count * total.dtype.size())?;
            }
            self.with_scalar(Operator::Divide, result, inputs as f64)?;
        }
        if self.is_narrow() {
            let wide = std::mem::replace(&mut result, self.part(Part::Narrow));
            self.workspace.run(self.queue, Operator::Cast, result, wide)?;
        }
        self.queue.broadcast(DevicePointer::own(result.address), targets, self.pass.bytes)
    }

    fn with_scalar(&mut self, operator: Operator, target: Vector, value: f64) -> Result<()> {
        let scalar = Vector { count: 1, ..self.part(Part::Scalar) };
        let bits =
            if scalar.dtype.is_integer() { value as i64 as u32 } else { (value as f32).to_bits() };
        self.queue.write(scalar.address, bits.into())?;
        self.workspace.run(self.queue, operator, target, scalar)
    }

    fn part(&self, part: Part) -> Vector {
        let Pass { dtype, bytes, .. } = self.pass;
        let is_widened = self.is_narrow() && !matches!(part, Part::Narrow);
        Vector {
            address: self.scratch + (part as usize * PART_BYTES) as u64,
            dtype: if is_widened { DType::F32 } else { dtype },
            count: bytes / dtype.size(),
        }
    }
}

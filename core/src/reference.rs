//! What a reduction must give, worked out the slow and plain way, for tests and benchmarks.

use bytemuck::pod_read_unaligned as read;

use crate::topology::{Topology, halves};
use crate::{DType, F8E4M3, F8E5M2, Op, bf16, f16};

/// The order in which a reduction combines the ranks' inputs.
#[derive(Clone, Debug)]
pub enum Order {
    /// One rank's input.
    Rank(usize),
    /// These, from left to right.
    Sequence(Vec<Order>),
}

impl Order {
    /// Rank order on each host, and then the tree of hosts.
    pub fn of_all(hosts: &Topology) -> Self {
        Self::tree(hosts, 0..hosts.count())
    }

    /// That of a scan, up to `rank`: the subtrees before its host, nearest first, and then the
    /// ranks of that host. If hosts' ranks are not consecutive, it is rank order.
    pub fn up_to(hosts: &Topology, rank: usize) -> Self {
        if !hosts.are_consecutive() {
            return Self::ranks(0..=rank);
        }
        let (host, mut node, mut before) = (hosts.host(rank), 0..hosts.count(), Vec::new());
        while node.len() > 1 {
            let [left, right] = halves(node);
            node = if left.contains(&host) {
                left
            } else {
                before.insert(0, Self::tree(hosts, left));
                right
            };
        }
        let own = Self::ranks(hosts.members(host)[0]..=rank);
        if before.is_empty() { own } else { Self::Sequence(vec![Self::Sequence(before), own]) }
    }

    /// Combines the values that `input` gives for its ranks.
    pub fn fold<T: Default>(&self, input: &impl Fn(usize) -> T, combine: &impl Fn(T, T) -> T) -> T {
        match self {
            Self::Rank(rank) => input(*rank),
            Self::Sequence(parts) => parts
                .iter()
                .map(|part| part.fold(input, combine))
                .reduce(combine)
                .unwrap_or_default(),
        }
    }

    fn ranks(ranks: impl Iterator<Item = usize>) -> Self {
        Self::Sequence(ranks.map(Self::Rank).collect())
    }

    fn tree(hosts: &Topology, node: std::ops::Range<usize>) -> Self {
        match node.len() {
            1 => Self::ranks(hosts.members(node.start).iter().copied()),
            _ => Self::Sequence(halves(node).map(|half| Self::tree(hosts, half)).into()),
        }
    }
}

/// Reduces `inputs`, which are equally long, in rank order.
pub fn reduce(dtype: DType, op: Op, inputs: &[&[u8]]) -> Vec<u8> {
    reduce_in(&Order::ranks(0..inputs.len()), dtype, op, inputs)
}

/// Reduces `inputs`, which are equally long, in `order`.
pub fn reduce_in(order: &Order, dtype: DType, op: Op, inputs: &[&[u8]]) -> Vec<u8> {
    let mut output = Vec::with_capacity(inputs[0].len());
    for start in (0..inputs[0].len()).step_by(dtype.size()) {
        let element = |rank: usize| &inputs[rank][start..start + dtype.size()];
        if dtype.is_integer() {
            let result =
                integers(dtype, op, (0..inputs.len()).map(|rank| integer(dtype, element(rank))));
            output.extend(&result.to_le_bytes()[..dtype.size()]);
        } else {
            let result =
                floats(dtype, op, order, inputs.len(), |rank| decode(dtype, element(rank)));
            append(&mut output, dtype, result);
        }
    }
    output
}

/// The bytes of `values` as elements of `dtype`.
pub fn encode(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.into_iter().for_each(|value| append(&mut bytes, dtype, value));
    bytes
}

/// The value of one element.
pub fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F8E4M3 => F8E4M3(bytes[0]).to_f32().into(),
        DType::F8E5M2 => F8E5M2(bytes[0]).to_f32().into(),
        DType::F16 => read::<f16>(bytes).into(),
        DType::BF16 => read::<bf16>(bytes).into(),
        DType::F32 => read::<f32>(bytes).into(),
        DType::F64 => read(bytes),
        _ => integer(dtype, bytes) as f64,
    }
}

/// How many elements of two results differ. All NaNs count as the same.
pub fn differences(dtype: DType, one: &[u8], other: &[u8]) -> usize {
    let differ = |(a, b): &(&[u8], &[u8])| {
        a != b && !(decode(dtype, a).is_nan() && decode(dtype, b).is_nan())
    };
    if one == other {
        0
    } else {
        one.chunks(dtype.size()).zip(other.chunks(dtype.size())).filter(differ).count()
    }
}

fn append(bytes: &mut Vec<u8>, dtype: DType, value: f64) {
    let single = value as f32;
    match dtype {
        DType::F8E4M3 => bytes.push(F8E4M3::from_f32(single).0),
        DType::F8E5M2 => bytes.push(F8E5M2::from_f32(single).0),
        DType::F16 => bytes.extend(f16::from_f32(single).to_le_bytes()),
        DType::BF16 => bytes.extend(bf16::from_f32(single).to_le_bytes()),
        DType::F32 => bytes.extend(single.to_le_bytes()),
        DType::F64 => bytes.extend(value.to_le_bytes()),
        _ => bytes.extend(&(value as i128).to_le_bytes()[..dtype.size()]),
    }
}

fn integer(dtype: DType, bytes: &[u8]) -> i128 {
    wrap(dtype, bytes.iter().rev().fold(0, |value, &byte| value << 8 | i128::from(byte)))
}

fn wrap(dtype: DType, value: i128) -> i128 {
    let spare = 128 - 8 * dtype.size();
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => value << spare >> spare,
        _ => ((value as u128) << spare >> spare) as i128,
    }
}

fn integers(dtype: DType, op: Op, values: impl ExactSizeIterator<Item = i128>) -> i128 {
    let ranks = values.len() as i128;
    let scaled = values.map(|value| wrap(dtype, value.wrapping_mul(op.factor() as i128)));
    let total = scaled.reduce(|a, b| match op {
        Op::Sum | Op::Avg | Op::ScaledSum(_) => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
    });
    wrap(dtype, total.unwrap_or(0) / if op == Op::Avg { ranks } else { 1 })
}

/// Doing an `f32` operation in `f64` and rounding gives exactly the `f32` result.
fn floats(dtype: DType, op: Op, order: &Order, ranks: usize, value: impl Fn(usize) -> f64) -> f64 {
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let total =
        order.fold(&|rank| round(value(rank) * round(op.factor())), &|a: f64, b| match op {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Op::Prod => round(a * b),
            Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
            Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
            _ => round(a + b),
        });
    round(total / if op == Op::Avg { ranks as f64 } else { 1.0 })
}

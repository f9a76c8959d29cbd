//! One-sided calls whose arguments have been checked and whose peers' addresses have been found.
//!
//! A GPU's kernel takes one as its parameter, so the layouts match `one_sided.hpp` there. An
//! address of zero stands for none.

use bytemuck::NoUninit;
use symcoll_core::{DType, Result, Scalar, reference, with_type};

/// A [`DType`] that fills a word.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(transparent)]
pub struct Kind(u64);

impl From<DType> for Kind {
    fn from(dtype: DType) -> Self {
        Self(dtype as u64)
    }
}

impl Kind {
    /// The type.
    pub fn dtype(self) -> DType {
        DType::from_repr(self.0 as u8).unwrap_or(DType::U8)
    }
}

/// A number that the host gave, or that is in device memory.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Number {
    /// Where it is on the device.
    pub address: u64,
    /// Its bits, if it has no address.
    pub bits: u64,
    /// Its type.
    pub kind: Kind,
}

impl Number {
    /// Its bits, unless they are in device memory.
    pub fn known(self) -> Option<u64> {
        (self.address == 0).then_some(self.bits)
    }

    /// Its bits as a `dtype`. `read` fills bytes from an address on the device.
    pub fn resolve(
        self,
        dtype: DType,
        read: impl FnOnce(&mut [u8], u64) -> Result<()>,
    ) -> Result<u64> {
        let (given, mut word) = (self.kind.dtype(), self.bits.to_le_bytes());
        if self.known().is_none() {
            read(&mut word[..given.size()], self.address)?;
        }
        let word = u64::from_le_bytes(word);
        let bits = with_type!(given, T in scalars => T::from_word(word).to_word(), word);
        Ok(Self { bits, ..self }.converted(dtype).bits)
    }

    /// The same value in another type, as a cast in C would give it. Its bits must be known.
    pub fn converted(self, dtype: DType) -> Self {
        let given = self.kind.dtype();
        let mut bits = self.bits.to_le_bytes();
        if given != dtype && !(given.is_integer() && dtype.is_integer()) {
            let value = reference::decode(given, &bits[..given.size()]);
            bits[..dtype.size()].copy_from_slice(&reference::encode(dtype, [value]));
        }
        Self { address: 0, bits: u64::from_le_bytes(bits), kind: dtype.into() }
    }
}

/// An array, and a position in it.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Element {
    /// The array's address.
    pub start: u64,
    /// Its length.
    pub count: u64,
    /// Its type.
    pub kind: Kind,
    /// The position.
    pub index: Number,
}

impl Element {
    /// The address of `count` elements from `index`, if the array has them.
    pub fn address(self, index: u64, count: u64) -> Option<u64> {
        let size = self.kind.dtype().size() as u64;
        (index.checked_add(count)? <= self.count).then(|| self.start + index * size)
    }
}

/// An [`Update`](symcoll_core::Update) without its operands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, strum::FromRepr)]
#[repr(u64)]
#[expect(missing_docs, reason = "each is named for its operation")]
pub enum Change {
    Load,
    Store,
    Exchange,
    CompareExchange,
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    #[default]
    None,
}

/// An atomic operation, or a signal.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Atomic {
    /// What it applies to.
    pub element: Element,
    /// What it does.
    pub change: Change,
    /// The value that it stores or combines.
    pub operand: Number,
    /// What a compare-and-exchange expects.
    pub expected: Number,
    /// The address that gets the earlier value.
    pub earlier: u64,
}

/// A put or a get, and the signal that follows it.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Transfer {
    /// Where to write.
    pub target: Element,
    /// Where to read.
    pub source: Element,
    /// How many elements.
    pub count: Number,
    /// Bytes in each.
    pub size: u64,
    /// Its change is [`Change::None`] if there is no signal.
    pub signal: Atomic,
}

/// How many elements a query is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
#[repr(u64)]
#[expect(missing_docs, reason = "`Query::result` describes them")]
pub enum Extent {
    #[default]
    One,
    All,
    Any,
    Some,
}

/// A wait or a test.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Query {
    /// The one element, or else the whole array.
    pub elements: Element,
    /// The address of a byte for each element. One that is not zero leaves it out.
    pub status: u64,
    /// What to look for.
    pub extent: Extent,
    /// Whether it waits.
    pub blocks: u64,
    /// A [`Cmp`](symcoll_core::Cmp).
    pub cmp: u64,
    /// The right side for all elements.
    pub operand: Number,
    /// The address of a right side for each.
    pub operands: u64,
    /// The address that gets the one element's value, or else a count and then that many indices.
    pub result: u64,
}

/// Any one-sided call.
#[derive(Clone, Copy)]
pub enum OneSided {
    /// A put or a get.
    Transfer(Transfer),
    /// An atomic operation, or a signal.
    Atomic(Atomic),
    /// A wait or a test.
    Query(Query),
}

/// Why a call whose offset was in device memory failed its team.
pub const OUT_OF_BOUNDS: &str =
    "work on the device gave an offset, count, rank or address outside its symmetric array";

//! Device memory, and numbers that may be in it.

use std::marker::PhantomData;
use std::ops::Range;

use crate::{DType, Error, Result, Scalar};
use symcoll_device::calls;

/// Elements in a device's memory, from [`DeviceTeam::symmetric`] or [`DeviceTeam::private`].
///
/// [`DeviceTeam::symmetric`]: super::DeviceTeam::symmetric
/// [`DeviceTeam::private`]: super::DeviceTeam::private
pub struct DeviceArray {
    whole: DeviceSlice<'static>,
    /// Keeps the memory allocated.
    _owner: Box<dyn Send + Sync>,
}

impl DeviceArray {
    pub(super) fn new(
        address: u64,
        dtype: DType,
        count: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let whole = DeviceSlice { address, dtype, count, memory: PhantomData };
        Self { whole, _owner: Box::new(owner) }
    }

    /// All its elements.
    pub fn all(&self) -> DeviceSlice<'_> {
        self.whole
    }

    /// Some of its elements.
    pub fn slice(&self, elements: Range<usize>) -> Result<DeviceSlice<'_>> {
        self.whole.slice(elements)
    }
}

/// Some elements in a device's memory. Streams, not borrows, order the work on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceSlice<'a> {
    address: u64,
    dtype: DType,
    count: usize,
    memory: PhantomData<&'a ()>,
}

impl DeviceSlice<'_> {
    /// Memory that the program allocated. Symmetric memory is recognised by its address.
    ///
    /// # Safety
    ///
    /// The elements must be the device's memory, aligned for `dtype`, until the work on them is
    /// done.
    pub unsafe fn from_raw(address: u64, dtype: DType, count: usize) -> Self {
        Self { address, dtype, count, memory: PhantomData }
    }

    /// The address of the first element.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn count(self) -> usize {
        self.count
    }

    /// Their size in bytes.
    pub fn bytes(self) -> usize {
        self.count * self.dtype.size()
    }

    /// Some of the elements.
    pub fn slice(self, Range { start, end }: Range<usize>) -> Result<Self> {
        if start > end || end > self.count {
            let Self { count, dtype, .. } = self;
            return Err(Error::Invalid(format!("{start}..{end} is not within {count} x {dtype}")));
        }
        let address = self.address + (start * self.dtype.size()) as u64;
        Ok(Self { address, count: end - start, ..self })
    }

    /// The same bytes, as another type.
    pub fn cast(self, dtype: DType) -> Result<Self> {
        let bytes = self.bytes();
        if !(self.address as usize | bytes).is_multiple_of(dtype.size()) {
            return Err(Error::Invalid(format!(
                "these {bytes} bytes are not whole, aligned {dtype}"
            )));
        }
        Ok(Self { dtype, count: bytes / dtype.size(), ..self })
    }

    pub(super) fn addresses(self) -> Range<u64> {
        self.address..self.address + self.bytes() as u64
    }
}

/// An offset, count or value: a number now, or one element that is read when the stream gets there.
#[derive(Clone, Copy, Debug)]
pub enum Number<'a> {
    /// A number's type and bits.
    Host(DType, u64),
    /// An integer, `f32` or `f64` in device memory.
    Device(DeviceSlice<'a>),
}

impl<T: Scalar> From<T> for Number<'_> {
    fn from(value: T) -> Self {
        Self::Host(T::DTYPE, value.to_word())
    }
}

impl<'a> From<DeviceSlice<'a>> for Number<'a> {
    fn from(element: DeviceSlice<'a>) -> Self {
        Self::Device(element)
    }
}

impl Number<'_> {
    /// An offset or count, if it is known now. A negative one is larger than any array.
    pub(super) fn known(self) -> Result<Option<usize>> {
        let (Self::Host(dtype, _) | Self::Device(DeviceSlice { dtype, .. })) = self;
        match self {
            _ if !dtype.is_integer() => {
                Err(Error::Invalid(format!("an offset or count cannot be {dtype}")))
            }
            Self::Host(_, bits) => Ok(Some(bits as usize)),
            Self::Device(_) => Ok(None),
        }
    }

    /// The number as a backend takes it.
    pub(super) fn described(self) -> Result<calls::Number> {
        match self {
            Self::Host(dtype, bits) => Ok(calls::Number { address: 0, bits, kind: dtype.into() }),
            Self::Device(DeviceSlice { address, dtype, count: 1, .. }) if dtype.is_scalar() => {
                Ok(calls::Number { address, bits: 0, kind: dtype.into() })
            }
            Self::Device(slice) => {
                Err(Error::Invalid(format!("a number cannot be {} x {}", slice.count, slice.dtype)))
            }
        }
    }
}

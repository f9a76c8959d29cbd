//! Arrays that are known by address, and positions in them.

use std::ops::Range;

use bytemuck::Pod;

use crate::device::{self, DeviceSlice};
use crate::{DType, Error, Result, limits};

/// Contiguous elements in host or device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    address: usize,
    count: usize,
    dtype: DType,
}

impl Span {
    /// No elements.
    pub const EMPTY: Self = Self { address: 0, count: 0, dtype: DType::U8 };

    /// Refuses a null `start` and an impossible `count`. `name` labels the argument in errors.
    ///
    /// # Safety
    ///
    /// The calls that take spans are safe functions, so this covers each call that is given the
    /// span. The elements must be in the memory of that call's [`Target`](super::Target), writable
    /// if the call writes them, and not borrowed. They, and any [`Allocation`](super::Allocation)
    /// that holds them, must stay valid until the call's work is done.
    #[inline(always)]
    pub unsafe fn new<T>(name: &str, start: *const T, count: usize, dtype: DType) -> Result<Self> {
        if count > (limits::MAX_ALLOCATION << 8) >> dtype.size().trailing_zeros() {
            return Err(Error::invalid(format_args!(
                "the {} cannot hold {} elements",
                { name },
                { count }
            )));
        }
        if start.is_null() && count > 0 {
            return Err(Error::invalid(format_args!("the {} is NULL", { name })));
        }
        Ok(Self { address: start.expose_provenance(), count, dtype })
    }

    /// The address of the first element.
    #[inline(always)]
    pub fn address(self) -> usize {
        self.address
    }

    /// The number of elements.
    #[inline(always)]
    pub fn count(self) -> usize {
        self.count
    }

    /// Their type.
    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Their size.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.count * self.dtype.size()
    }

    /// The elements in host memory as a slice. It fails unless they are aligned for `T`.
    ///
    /// # Safety
    ///
    /// They must stay valid and unchanged during `'a`.
    #[inline(always)]
    pub unsafe fn as_slice<'a, T: Pod>(self) -> Result<&'a [T]> {
        // SAFETY: the pointer is aligned, and the caller guarantees the rest.
        Ok(unsafe { &*self.pointer()? })
    }

    /// The mutable form of [`Self::as_slice`].
    ///
    /// # Safety
    ///
    /// The elements must be writable, and nothing else may use them during `'a`.
    #[inline(always)]
    pub unsafe fn as_mut_slice<'a, T: Pod>(self) -> Result<&'a mut [T]> {
        // SAFETY: the pointer is aligned, and the caller guarantees the rest.
        Ok(unsafe { &mut *self.pointer()? })
    }

    #[inline(always)]
    fn pointer<T>(self) -> Result<*mut [T]> {
        let address = if self.count == 0 { align_of::<T>() } else { self.address };
        let start = std::ptr::with_exposed_provenance_mut::<T>(address);
        if !start.is_aligned() {
            return Err(Error::invalid(format_args!("the address is not aligned for {}", {
                self.dtype
            })));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(start, self.bytes() / size_of::<T>()))
    }

    /// `count` elements of `dtype`, from `offset` bytes in. They must lie within this span.
    #[inline(always)]
    pub(super) fn view(self, offset: usize, count: usize, dtype: DType) -> Self {
        Self { address: self.address + offset, count, dtype }
    }

    #[inline(always)]
    pub(super) fn addresses(self) -> Range<u64> {
        self.address as u64..self.address as u64 + self.bytes() as u64
    }

    pub(super) fn on_device(self) -> Result<DeviceSlice<'static>> {
        // SAFETY: `new` requires device memory for a device's calls. The cast checks the alignment.
        unsafe { DeviceSlice::from_raw(self.address as u64, DType::U8, self.bytes()) }
            .cast(self.dtype)
    }
}

/// An offset, a count or a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// The number itself. A value has the type of the array that it is for, and these are its bits.
    Host(u64),
    /// One element in device memory, which is read in stream order.
    Device(Span),
}

impl Number {
    #[inline(always)]
    pub(super) fn on_host(self) -> Result<u64> {
        match self {
            Self::Host(bits) => Ok(bits),
            Self::Device(_) => {
                Err(Error::invalid(format_args!("a host team cannot read a device")))
            }
        }
    }

    pub(super) fn on_device(self, dtype: DType) -> Result<device::Number<'static>> {
        match self {
            Self::Host(bits) => Ok(device::Number::Host(dtype, bits)),
            Self::Device(element) => element.on_device().map(Into::into),
        }
    }
}

/// An array, and an offset in it in elements.
#[derive(Clone, Copy, Debug)]
pub struct At(pub Span, pub Number);

impl From<Span> for At {
    #[inline(always)]
    fn from(array: Span) -> Self {
        Self(array, Number::Host(0))
    }
}

impl At {
    /// The `count` elements that start here, if the array has them.
    #[inline(always)]
    pub(super) fn take(self, name: &str, count: usize) -> Result<Span> {
        let (array, offset) = (self.0, self.1.on_host()? as usize);
        if offset > array.count || count > array.count - offset {
            return Err(Error::invalid(format_args!(
                "{} elements from offset {} do not fit in the {}, which has {}",
                { count },
                { offset },
                { name },
                { array.count }
            )));
        }
        Ok(array.view(offset * array.dtype.size(), count, array.dtype))
    }

    pub(super) fn on_device(self) -> Result<device::At<'static>> {
        Ok(self.0.on_device()?.at(self.1.on_device(DType::U64)?))
    }
}

//! The memory of any Python array, without a copy.

use std::ops::Range;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::device::{DeviceView, Site};
use crate::dlpack::{self, Taken};
use crate::errors::invalid;
use crate::kind::{Class, Kind};

/// Bytes of an array. They stay valid while its [`View`] lives, which a [`Request`] sees to.
///
/// Python has no borrow checker: a thread that writes an array during a call races, as in NumPy.
///
/// [`Request`]: crate::request::Request
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Bytes {
    address: usize,
    length: usize,
}

impl Bytes {
    pub fn addresses(self) -> Range<usize> {
        self.address..self.address + self.length
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.addresses().end.min(other.addresses().end)
    }

    pub fn part(self, offset: usize, length: usize) -> Option<Self> {
        (offset.checked_add(length)? <= self.length)
            .then(|| Self { address: self.address + offset, length })
    }

    /// Where an empty array's pointer may be null, this is aligned for any element.
    fn start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(if self.length == 0 { 8 } else { self.address })
    }
}

impl<T: bytemuck::Pod> AsRef<[T]> for Bytes {
    fn as_ref(&self) -> &[T] {
        // SAFETY: the array is alive, and `View::new` has checked that it is aligned for its type.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start(), self.length) })
    }
}

impl<T: bytemuck::Pod> AsMut<[T]> for Bytes {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Callers take this only from `View::writable`, and rule out overlaps.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.start(), self.length)
        })
    }
}

/// A contiguous array. Only [`View::anywhere`] gives one whose `bytes` the host must not touch.
pub struct View {
    pub bytes: Bytes,
    pub kind: Kind,
    pub site: Option<Site>,
    is_writable: bool,
    owner: Owner,
    /// Keeps a torch tensor's storage where it is.
    _pin: Option<Py<PyAny>>,
}

enum Owner {
    Object { _held: Py<PyAny> },
    Buffer { _held: PyUntypedBuffer },
}

impl View {
    pub fn new(array: &Bound<PyAny>) -> PyResult<Self> {
        let view = Self::anywhere(array)?;
        view.site
            .is_none()
            .then_some(view)
            .ok_or_else(|| invalid("this call takes only arrays on the CPU"))
    }

    #[inline(always)]
    pub fn anywhere(array: &Bound<PyAny>) -> PyResult<Self> {
        let py = array.py();
        let view = if let Ok(view) = array.cast_exact::<DeviceView>() {
            let DeviceView { address, bytes, element, .. } = *view.get();
            Self {
                bytes: Bytes { address, length: bytes },
                kind: Kind::of_dlpack(element),
                site: Some(view.get().site(py)?),
                is_writable: true,
                _pin: None,
                owner: Owner::Object { _held: array.clone().unbind() },
            }
        } else if let Some(taken) = Taken::quickly(array)? {
            let view = Self::of_tensor(taken)?;
            // torch describes a lazy conjugate or negation as the bytes beneath it.
            let lazy = if view.kind.class == Class::Complex {
                intern!(py, "is_conj")
            } else {
                intern!(py, "is_neg")
            };
            if array.call_method0(lazy).is_ok_and(|answer| answer.is_truthy().unwrap_or(false)) {
                return Err(invalid(
                    "the tensor is a lazy conjugate or negation: resolve it first",
                ));
            }
            view
        } else if let Ok(buffer) = PyUntypedBuffer::get(array) {
            Self::of_buffer(buffer)?
        } else if array.hasattr(intern!(py, "__dlpack__"))? {
            Self::of_tensor(Taken::by_capsule(array)?)?
        } else {
            let name = array.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array with DLPack or the buffer protocol, not {name}"
            )));
        };
        let Bytes { address, length } = view.bytes;
        if length > 0 && (address == 0 || !address.is_multiple_of(view.kind.element.dtype.size())) {
            return Err(invalid(
                "the array has no memory of its own, or is not aligned for its type",
            ));
        }
        Ok(view)
    }

    /// Readies the view of `array` for a call that outlasts this one. An exported buffer cannot be
    /// resized, but a tensor's storage can.
    pub fn pin(&mut self, array: &Bound<PyAny>) -> PyResult<()> {
        static PIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if matches!(self.owner, Owner::Buffer { .. }) {
            return Ok(());
        }
        let pin = PIN.import(array.py(), "symcoll._storage", "pin")?.call1((array,))?;
        self._pin = Some(pin.unbind());
        Ok(())
    }

    pub fn pinned(mut self, array: &Bound<PyAny>) -> PyResult<Self> {
        self.pin(array).map(|()| self)
    }

    pub fn writable(self) -> PyResult<Self> {
        self.check_writable().map(|()| self)
    }

    pub fn check_writable(&self) -> PyResult<()> {
        self.is_writable.then_some(()).ok_or_else(|| invalid("the array is read-only"))
    }

    fn of_tensor(taken: Taken) -> PyResult<Self> {
        let dlpack::Tensor { device, code, bits, lanes, .. } = taken.tensor;
        if device[0] == dlpack::NPU {
            return Err(invalid(
                "an NPU's array needs its stream: pass symcoll.device_view(...), or a symmetric array's on(stream)",
            ));
        }
        let site =
            (device[0] != dlpack::CPU).then(|| Site::new(device, taken.stream)).transpose()?;
        let bytes = (usize::from(bits) * usize::from(lanes)).div_ceil(8);
        let kind =
            if lanes == 1 { Kind::new(code, bytes) } else { Kind::opaque(&[code, bits], bytes) };
        let count = taken.contiguous_count().ok_or_else(scattered)?;
        let bytes = Bytes { address: taken.address(), length: count * bytes };
        Ok(Self {
            bytes,
            kind,
            site,
            is_writable: taken.is_writable,
            _pin: None,
            owner: Owner::Object { _held: taken.owner.unbind() },
        })
    }

    #[inline(always)]
    fn of_buffer(buffer: PyUntypedBuffer) -> PyResult<Self> {
        let format = buffer.format().to_bytes();
        if format.contains(&b'O')
            || (format.starts_with(b">") || format.starts_with(b"!")) && buffer.item_size() > 1
        {
            return Err(invalid("arrays of objects, and big-endian arrays, cannot be exchanged"));
        }
        let format = [b"@", b"=", b"<"]
            .iter()
            .find_map(|order| format.strip_prefix(*order))
            .unwrap_or(format);
        let code = match format {
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => 0,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => 1,
            b"e" | b"f" | b"d" => 2,
            b"Zf" | b"Zd" => 5,
            b"?" => 6,
            _ => u8::MAX,
        };
        buffer.is_c_contiguous().then_some(()).ok_or_else(scattered)?;
        let bytes =
            Bytes { address: buffer.buf_ptr().expose_provenance(), length: buffer.len_bytes() };
        let (size, is_writable) = (buffer.item_size(), !buffer.readonly());
        let kind =
            if code == u8::MAX { Kind::of_format(format, size) } else { Kind::new(code, size) };
        Ok(Self {
            bytes,
            kind,
            site: None,
            is_writable,
            _pin: None,
            owner: Owner::Buffer { _held: buffer },
        })
    }

    pub fn count(&self) -> usize {
        self.bytes.length.checked_div(self.kind.size()).unwrap_or(0)
    }

    /// The bytes of `count` elements from `offset`.
    pub fn part(&self, name: &str, offset: usize, count: usize) -> PyResult<Bytes> {
        let part = self
            .bytes
            .part(offset.saturating_mul(self.kind.size()), count.saturating_mul(self.kind.size()));
        part.ok_or_else(|| {
            invalid(format!(
                "{count} elements from offset {offset} do not fit in the {name}, which has {}",
                self.count()
            ))
        })
    }

    pub fn check_same_kind(&self, other: &Self) -> PyResult<()> {
        let error = || {
            PyTypeError::new_err(format!(
                "one array holds {}, and the other {}",
                self.kind, other.kind
            ))
        };
        if self.site != other.site {
            return Err(invalid("the arrays are on different devices or streams"));
        }
        (self.kind == other.kind).then_some(()).ok_or_else(error)
    }
}

fn scattered() -> PyErr {
    invalid("the array is not contiguous in row-major order")
}

//! The element types of Python's arrays.

use symcoll::{DType, ElementType};

/// An array's element type, as `lanes` values of `element`. A complex number has two lanes, and an
/// opaque element has one for each byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub element: ElementType,
    pub lanes: usize,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Number,
    Bool,
    Complex,
    /// Bytes that can be moved, but not reduced.
    Opaque,
}

impl Kind {
    /// The element type of a call with no arrays.
    pub fn byte() -> Self {
        Self::new(1, 1)
    }
    /// The element with a DLPack type code and size.
    #[inline(always)]
    pub fn new(code: u8, bytes: usize) -> Self {
        use DType::*;
        let by_size = |types: [Option<DType>; 4], bytes: usize| {
            *types.get(bytes.trailing_zeros() as usize).filter(|_| bytes.is_power_of_two())?
        };
        let floats = [None, Some(F16), Some(F32), Some(F64)];
        let (dtype, class) = match code {
            0 => (by_size([I8, I16, I32, I64].map(Some), bytes), Class::Number),
            1 => (by_size([U8, U16, U32, U64].map(Some), bytes), Class::Number),
            2 => (by_size(floats, bytes), Class::Number),
            4 => (Some(BF16), Class::Number),
            5 => (by_size(floats, bytes / 2), Class::Complex),
            6 => (Some(U8), Class::Bool),
            10 => (Some(F8E4M3), Class::Number),
            12 => (Some(F8E5M2), Class::Number),
            _ => (None, Class::Opaque),
        };
        let Some(dtype) = dtype else { return Self::opaque(&[code], bytes) };
        let element = match class {
            Class::Bool => ElementType::BOOL,
            Class::Complex => ElementType::complex(dtype),
            _ => dtype.into(),
        };
        Self { element, lanes: bytes / dtype.size(), class }
    }

    /// An element of `bytes` that is known only by its `description`.
    pub fn opaque(description: &[u8], bytes: usize) -> Self {
        let name = [description, &bytes.to_le_bytes()].concat();
        Self { element: ElementType::named(&name, DType::U8), lanes: bytes, class: Class::Opaque }
    }

    /// An element that is known only by its buffer-protocol format. NumPy spells one record type in
    /// several ways, depending on an array's length and alignment, so those differences are
    /// dropped.
    pub fn of_format(format: &[u8], bytes: usize) -> Self {
        let codes = format.iter().filter(|code| !b"@=<^x".contains(code)).map(|code| match code {
            b'l' => b'q',
            b'L' => b'Q',
            other => *other,
        });
        Self::opaque(&Vec::from_iter(codes), bytes)
    }

    /// The element with a DLPack type code and a size in bits.
    pub fn of_dlpack((code, bits): (u8, u8)) -> Self {
        Self::new(code, usize::from(bits / 8))
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.class {
            Class::Number | Class::Bool => write!(f, "{}", self.element),
            Class::Complex => write!(f, "complex {}", self.element.dtype),
            Class::Opaque => write!(f, "{}-byte items", self.lanes),
        }
    }
}

//! The element types of Python's arrays.

use symcoll::DType;

/// An array's element: `lanes` of `dtype`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub dtype: DType,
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
    /// The element with a DLPack type code and size.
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
        match dtype {
            Some(dtype) => Self { dtype, lanes: bytes / dtype.size(), class },
            None => Self { dtype: U8, lanes: bytes, class: Class::Opaque },
        }
    }

    pub fn size(self) -> usize {
        self.dtype.size() * self.lanes
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.class {
            Class::Number => write!(f, "{}", self.dtype),
            Class::Bool => write!(f, "bool"),
            Class::Complex => write!(f, "complex {}", self.dtype),
            Class::Opaque => write!(f, "{}-byte items", self.lanes),
        }
    }
}

//! The kinds of device.

use std::str::FromStr;

use strum::VariantArray;
use symcoll_device::Device;
#[cfg(any(feature = "hip", feature = "cuda"))]
use symcoll_gpu::{Gpu, Vendor};

use crate::{Error, Result};

/// A kind of device. As text, each is the name of its feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// AMD GPUs.
    #[cfg(feature = "hip")]
    Hip = 0,
    /// NVIDIA GPUs.
    #[cfg(feature = "cuda")]
    Cuda = 1,
    /// Ascend NPUs.
    #[cfg(feature = "acl")]
    Acl = 2,
}

impl Backend {
    /// The backends that were compiled in.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// How many devices there are. A missing library, or none at all, is an error.
    pub fn devices(self) -> Result<usize> {
        match self {
            #[cfg(feature = "hip")]
            Self::Hip => Gpu::count(Vendor::Hip),
            #[cfg(feature = "cuda")]
            Self::Cuda => Gpu::count(Vendor::Cuda),
            #[cfg(feature = "acl")]
            Self::Acl => symcoll_acl::Npu::count(),
        }
    }

    /// The model of a device.
    pub fn device_name(self, ordinal: usize) -> Result<String> {
        Ok(self.open(ordinal)?.name().into())
    }

    pub(super) fn open(self, ordinal: usize) -> Result<&'static dyn Device> {
        Ok(match self {
            #[cfg(feature = "hip")]
            Self::Hip => Gpu::open(Vendor::Hip, ordinal)?,
            #[cfg(feature = "cuda")]
            Self::Cuda => Gpu::open(Vendor::Cuda, ordinal)?,
            #[cfg(feature = "acl")]
            Self::Acl => symcoll_acl::Npu::open(ordinal)?,
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = Vec::from_iter(Self::ALL.iter().map(Self::to_string));
        let position = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
        let unknown =
            || format!("this build has the backends {}, and not {text:?}", names.join(", "));
        position.map(|position| Self::ALL[position]).ok_or_else(|| Error::Invalid(unknown()))
    }
}

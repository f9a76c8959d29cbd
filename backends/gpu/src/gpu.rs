//! One device, as this process sees it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, OnceLock};

use strum::VariantArray;
use symcoll_core::{DType, Error, Result, lock};
use symcoll_device::call;
use symcoll_device::loader::{Function, Handle, handle};

use crate::driver::{Driver, Own, constants};
use crate::layout::{THREADS, library_source};
use crate::{Kernel, Module, Vendor};

static OPEN: Mutex<BTreeMap<(u8, usize), &Gpu>> = Mutex::new(BTreeMap::new());

/// A device. It stays open for as long as the process lives.
pub struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) ordinal: c_int,
    /// CUDA's primary context, which the runtime API and so the frameworks use too.
    pub(crate) context: usize,
    pub(crate) name: String,
    pub(crate) bus_id: String,
    library: OnceLock<Result<Library>>,
}

/// The library's own kernels.
pub struct Library {
    /// Plays a [`Program`](crate::layout::Program), by [`DType`].
    pub collectives: Vec<Kernel>,
    /// Takes a context and a [`Transfer`](symcoll_device::calls::Transfer).
    pub transfer: Kernel,
    /// Takes a context and an [`Atomic`](symcoll_device::calls::Atomic).
    pub atomic: Kernel,
    /// Takes a context and a [`Query`](symcoll_device::calls::Query).
    pub query: Kernel,
    /// How many blocks of a collective the device runs at once.
    pub resident_blocks: usize,
}

impl Gpu {
    /// How many devices there are. A missing library, or none at all, is an error.
    pub fn count(vendor: Vendor) -> Result<usize> {
        let (driver, mut count) = (Driver::get(vendor)?, 0);
        // SAFETY: it fills one integer.
        unsafe { call!(driver, driver.common.device_count, &mut count) }?;
        (count > 0)
            .then_some(count as usize)
            .ok_or_else(|| Error::Device(format!("there is no {vendor} device")))
    }

    /// The device with `ordinal`.
    pub fn open(vendor: Vendor, ordinal: usize) -> Result<&'static Self> {
        let (driver, count) = (Driver::get(vendor)?, Self::count(vendor)?);
        if ordinal >= count {
            return Err(Error::Device(format!(
                "there is no {vendor} device {ordinal} among {count}"
            )));
        }
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&(vendor as u8, ordinal)) {
            return Ok(gpu);
        }
        let text = |function: Function<
            unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int,
        >| {
            let mut text = [0u8; 256];
            // SAFETY: it writes fewer bytes than the buffer holds.
            unsafe { call!(driver, function, text.as_mut_ptr().cast(), 255, ordinal as c_int) }?;
            Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
        };
        let mut context: Handle = std::ptr::null_mut();
        if let Own::Cuda(cuda) = &driver.own {
            // SAFETY: it fills one handle.
            unsafe { call!(driver, cuda.primary_context, &mut context, ordinal as c_int) }?;
        }
        let (name, bus_id) = (text(driver.common.device_name)?, text(driver.common.bus_id)?);
        let gpu = Self {
            driver,
            ordinal: ordinal as c_int,
            context: context.expose_provenance(),
            name,
            bus_id,
            library: OnceLock::new(),
        };
        Ok(open.entry((vendor as u8, ordinal)).or_insert(Box::leak(Box::new(gpu))))
    }

    pub(crate) fn opened() -> Vec<&'static Self> {
        lock(&OPEN).values().copied().collect()
    }

    /// The library's kernels, all loaded at once: loading one later would wait for a spinning peer.
    pub fn library(&'static self) -> Result<&'static Library> {
        let load = || {
            let module = Module::compile(self, &library_source())?;
            let collectives =
                DType::VARIANTS.iter().map(|dtype| module.kernel(&format!("collective_{dtype}")));
            let collectives = collectives.collect::<Result<Vec<_>>>()?;
            let occupancy = collectives
                .iter()
                .try_fold(usize::MAX, |least, kernel| Ok(least.min(kernel.occupancy(THREADS)?)))?;
            let processors =
                self.attribute(constants::MULTIPROCESSOR_COUNT[self.driver.vendor as usize])?;
            let [transfer, atomic, query] =
                ["transfer", "atomic", "query"].map(|name| module.kernel(name));
            let resident_blocks = occupancy * processors as usize;
            Ok(Library {
                collectives,
                transfer: transfer?,
                atomic: atomic?,
                query: query?,
                resident_blocks,
            })
        };
        self.library.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// What to compile for, where the compiler cannot tell by itself.
    pub(crate) fn architecture(&self) -> Result<Option<String>> {
        let [major, minor] = constants::CUDA_COMPUTE_CAPABILITY;
        let name = || Ok(format!("sm_{}{}", self.attribute(major)?, self.attribute(minor)?));
        (self.driver.vendor == Vendor::Cuda).then(name).transpose()
    }

    /// Runs `calls` with this device current, and then puts the thread's own back.
    pub(crate) fn enter<R>(&self, calls: impl FnOnce(&Driver) -> Result<R>) -> Result<R> {
        let driver = self.driver;
        macro_rules! with_current {
            ($api:expr, $wanted:expr) => {{
                let mut earlier = $wanted;
                call!(driver, $api.current, &mut earlier)?;
                if earlier == $wanted {
                    return calls(driver);
                }
                call!(driver, $api.make_current, $wanted)?;
                let outcome = calls(driver);
                call!(driver, $api.make_current, earlier).and(outcome)
            }};
        }
        // SAFETY: these calls only read and set the thread's current device.
        unsafe {
            match &driver.own {
                Own::Hip(hip) => with_current!(hip, self.ordinal),
                Own::Cuda(cuda) => with_current!(cuda, handle(self.context)),
            }
        }
    }

    fn attribute(&self, attribute: c_int) -> Result<c_int> {
        let (driver, mut value) = (self.driver, 0);
        // SAFETY: it fills one integer.
        unsafe { call!(driver, driver.common.attribute, &mut value, attribute, self.ordinal) }
            .map(|()| value)
    }
}

//! A device's objects, each freed when it is dropped.

use std::ffi::{CString, c_int, c_void};
use std::sync::Arc;

use symcoll_core::{Error, Result};

use symcoll_device::loader::{Function, Handle, handle};
use symcoll_device::{Stream, call};

use crate::driver::{Common, Driver, constants};
use crate::layout::Status;
use crate::{Gpu, compiler};

type Destructor = fn(&Common) -> Function<unsafe extern "C" fn(Handle) -> c_int>;

/// A vendor's object, and how to destroy it.
pub(crate) struct Owned {
    gpu: &'static Gpu,
    number: usize,
    destructor: Destructor,
}

impl Owned {
    pub fn create(
        gpu: &'static Gpu,
        destructor: Destructor,
        create: impl FnOnce(&Driver, &mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut created = std::ptr::null_mut();
        gpu.enter(|driver| create(driver, &mut created))?;
        Ok(Self { gpu, number: created.expose_provenance(), destructor })
    }

    pub fn handle(&self) -> Handle {
        handle(self.number)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object was made to go with this destructor, and is not used again.
        let _ = self.gpu.enter(|driver| unsafe {
            call!(driver, (self.destructor)(&driver.common), self.handle())
        });
    }
}

/// A [`Status`] in host memory that kernels reach at the same address.
pub struct HostStatus(Owned);

impl HostStatus {
    /// One that is all zeros.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: the call fills one address, of as many writable bytes as are then zeroed.
        Owned::create(
            gpu,
            |api| api.free_host,
            |driver, address| unsafe {
                let flags = constants::HOST_FLAGS[driver.vendor as usize];
                call!(driver, driver.common.allocate_host, address, size_of::<Status>(), flags)
                    .map(|()| address.write_bytes(0, size_of::<Status>()))
            },
        )
        .map(Self)
    }

    /// Its address.
    pub fn address(&self) -> u64 {
        self.0.number as u64
    }
}

impl std::ops::Deref for HostStatus {
    type Target = Status;

    fn deref(&self) -> &Status {
        // SAFETY: it is page-aligned and initialised, and consists of atomics.
        unsafe { &*self.0.handle().cast() }
    }
}

/// Compiled kernels, loaded on a device.
pub struct Module(Arc<Owned>);

impl Module {
    /// Compiles `source`, which may include `symcoll.hpp`, and loads it.
    pub fn compile(gpu: &'static Gpu, source: &str) -> Result<Self> {
        let architecture = gpu.architecture()?;
        let code = gpu.enter(|driver| {
            compiler::cached(driver.vendor, source, architecture.as_deref(), &gpu.name)
        })?;
        // SAFETY: the code is the compiler's, and the driver copies it.
        Owned::create(
            gpu,
            |api| api.unload_module,
            |driver, module| unsafe {
                call!(driver, driver.common.load_module, module, code.as_ptr().cast())
            },
        )
        .map(|module| Self(Arc::new(module)))
    }

    /// The `extern "C"` kernel with `name`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let name =
            CString::new(name).map_err(|_| Error::Invalid("a kernel's name has a NUL".into()))?;
        let mut function = std::ptr::null_mut();
        // SAFETY: it fills one handle.
        self.0.gpu.enter(|driver| unsafe {
            call!(driver, driver.common.function, &mut function, self.0.handle(), name.as_ptr())
        })?;
        Ok(Kernel { module: Arc::clone(&self.0), function: function.expose_provenance() })
    }
}

/// A kernel, which keeps its module loaded.
pub struct Kernel {
    module: Arc<Owned>,
    function: usize,
}

impl Kernel {
    /// Puts `blocks` blocks of `threads` threads on `stream`.
    ///
    /// # Safety
    ///
    /// `arguments` must hold the bytes of each of the kernel's parameters, and the kernel must touch
    /// only memory that is its to touch.
    pub unsafe fn launch(
        &self,
        blocks: u32,
        threads: u32,
        arguments: &[&[u8]],
        stream: &Stream,
    ) -> Result<()> {
        let mut pointers = Vec::from_iter(
            arguments.iter().map(|bytes| bytes.as_ptr().cast_mut().cast::<c_void>()),
        );
        let (function, stream, none) =
            (handle(self.function), handle(stream.raw()), std::ptr::null_mut());
        // SAFETY: the caller vouches for the arguments, which the driver copies.
        self.module.gpu.enter(|driver| unsafe {
            call!(
                driver,
                driver.common.launch,
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                pointers.as_mut_ptr(),
                none
            )
        })
    }

    /// How many blocks of `threads` one multiprocessor runs at once.
    pub(crate) fn occupancy(&self, threads: usize) -> Result<usize> {
        let mut blocks = 0;
        // SAFETY: it fills one integer.
        self.module.gpu.enter(|driver| unsafe {
            call!(
                driver,
                driver.common.occupancy,
                &mut blocks,
                handle(self.function),
                threads as c_int,
                0
            )
        })?;
        Ok(blocks as usize)
    }
}

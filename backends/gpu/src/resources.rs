//! A device's objects, each freed when it is dropped.

use std::ffi::{CString, c_int, c_void};
use std::sync::Arc;

use symcoll_core::{Error, Result};

use crate::driver::{Common, Driver, Function, Handle, IpcHandle, Own, call, constants};
use crate::gpu::handle;
use crate::layout::Status;
use crate::{Gpu, compiler};

type Destructor = fn(&Common) -> Function<unsafe extern "C" fn(Handle) -> c_int>;

/// A vendor's object, and how to destroy it if it is this library's.
struct Owned {
    gpu: &'static Gpu,
    number: usize,
    destructor: Option<Destructor>,
}

impl Owned {
    fn create(
        gpu: &'static Gpu,
        destructor: Destructor,
        create: impl FnOnce(&Driver, &mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut created = std::ptr::null_mut();
        gpu.enter(|driver| create(driver, &mut created))?;
        Ok(Self { gpu, number: created.expose_provenance(), destructor: Some(destructor) })
    }

    fn handle(&self) -> Handle {
        handle(self.number)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(destructor) = self.destructor {
            // SAFETY: the object was made to go with this destructor, and is not used again.
            let _ = self.gpu.enter(|driver| unsafe {
                call!(driver, destructor(&driver.common), self.handle())
            });
        }
    }
}

/// Device memory: this process's own, or another's mapped here. Freeing it waits for the device.
pub struct Allocation(Owned);

impl Allocation {
    /// Uninitialised memory. If `is_shared`, other devices see its changes while kernels run.
    pub fn new(gpu: &'static Gpu, bytes: usize, is_shared: bool) -> Result<Self> {
        // SAFETY: each call fills one address.
        let created = Owned::create(
            gpu,
            |api| api.free,
            |driver, address| unsafe {
                match &driver.own {
                    Own::Hip(hip) if is_shared => call!(
                        driver,
                        hip.allocate_coherent,
                        address,
                        bytes,
                        constants::HIP_FINE_GRAINED
                    ),
                    _ => call!(driver, driver.common.allocate, address, bytes.max(1)),
                }
            },
        );
        created.map(Self).map_err(|error| match error {
            Error::Exhausted(cause) => {
                Error::Exhausted(format!("device {} lacks {bytes} bytes: {cause}", gpu.ordinal()))
            }
            error => error,
        })
    }

    /// Maps what another process exported.
    pub fn import(gpu: &'static Gpu, exported: [u8; 64]) -> Result<Self> {
        // SAFETY: it fills one address.
        Owned::create(
            gpu,
            |api| api.close_import,
            |driver, address| unsafe {
                call!(
                    driver,
                    driver.common.import,
                    address,
                    IpcHandle(exported),
                    constants::LAZY_PEER_ACCESS
                )
            },
        )
        .map(Self)
    }

    /// What another process passes to [`Self::import`].
    pub fn export(&self) -> Result<[u8; 64]> {
        let mut exported = IpcHandle([0; 64]);
        // SAFETY: it fills one handle.
        self.0.gpu.enter(|driver| unsafe {
            call!(driver, driver.common.export, &mut exported, self.0.handle())
        })?;
        Ok(exported.0)
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.0.number as u64
    }

    /// The device that holds it, or that it is mapped for.
    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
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

/// A queue of work on a device. A clone is the same queue.
#[derive(Clone)]
pub struct Stream(Arc<Owned>);

impl Stream {
    /// A stream that does not wait for the default one.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: it fills one handle.
        Owned::create(
            gpu,
            |api| api.destroy_stream,
            |driver, stream| unsafe {
                call!(driver, driver.common.create_stream, stream, constants::NON_BLOCKING_STREAM)
            },
        )
        .map(|stream| Self(Arc::new(stream)))
    }

    /// A stream of the program's own.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `gpu`, or zero for the default one, for as long as this is used.
    pub unsafe fn borrow(gpu: &'static Gpu, raw: usize) -> Self {
        Self(Arc::new(Owned { gpu, number: raw, destructor: None }))
    }

    /// The vendor's handle.
    pub fn raw(&self) -> usize {
        self.0.number
    }

    /// The device that it belongs to.
    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.0.gpu.enter(|driver| unsafe {
            call!(driver, driver.common.synchronize_stream, self.0.handle())
        })
    }

    /// Makes later work on this stream wait for what `earlier` holds now. Between a capture and
    /// anything else there is no order to make.
    pub fn follow(&self, earlier: &Self) -> Result<()> {
        if self.raw() == earlier.raw() || self.is_capturing()? || earlier.is_capturing()? {
            return Ok(());
        }
        // SAFETY: both streams are live, and an event may be destroyed while it is waited for.
        unsafe {
            let event = Owned::create(
                self.0.gpu,
                |api| api.destroy_event,
                |driver, event| {
                    call!(driver, driver.common.create_event, event, constants::UNTIMED_EVENT)
                },
            )?;
            self.0.gpu.enter(|driver| {
                call!(driver, driver.common.record_event, event.handle(), earlier.0.handle())?;
                call!(driver, driver.common.wait_event, self.0.handle(), event.handle(), 0)
            })
        }
    }

    /// Copies to device memory after the stream's work, and waits for that.
    pub fn upload(&self, target: u64, source: &[u8]) -> Result<()> {
        // SAFETY: the driver checks the device's side, and the copy ends before the borrow does.
        self.in_turn(source.len(), |driver| unsafe {
            call!(
                driver,
                driver.common.upload,
                handle(target as usize),
                source.as_ptr().cast(),
                source.len(),
                self.0.handle()
            )
        })
    }

    /// Copies from device memory after the stream's work, and waits for that.
    pub fn download(&self, target: &mut [u8], source: u64) -> Result<()> {
        // SAFETY: as above.
        self.in_turn(target.len(), |driver| unsafe {
            call!(
                driver,
                driver.common.download,
                target.as_mut_ptr().cast(),
                handle(source as usize),
                target.len(),
                self.0.handle()
            )
        })
    }

    /// Zeroes device memory after the stream's work, and waits for that.
    pub fn zero(&self, target: u64, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks the addresses.
        self.in_turn(bytes, |driver| unsafe {
            call!(driver, driver.common.fill, handle(target as usize), 0, bytes, self.0.handle())
        })
    }

    /// Records what `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (gpu, stream) = (self.0.gpu, self.0.handle());
        // SAFETY: the stream is live, and each call fills at most one handle.
        unsafe {
            gpu.enter(|driver| {
                call!(driver, driver.common.begin_capture, stream, constants::RELAXED_CAPTURE)
            })?;
            let enqueued = enqueue();
            let graph = Owned::create(
                gpu,
                |api| api.destroy_graph,
                |driver, graph| call!(driver, driver.common.end_capture, stream, graph),
            );
            let graph = enqueued.and(graph)?;
            let instance = Owned::create(
                gpu,
                |api| api.destroy_instance,
                |driver, instance| {
                    call!(driver, driver.common.instantiate, instance, graph.handle(), 0)
                },
            )?;
            gpu.enter(|driver| {
                call!(driver, driver.common.upload_graph, instance.handle(), stream)
            })?;
            Ok(Graph(instance))
        }
    }

    /// A copy may hold the driver while it waits, and so keep a peer's thread from launching what
    /// the stream is waiting for. So the stream is drained first.
    fn in_turn(&self, bytes: usize, enqueue: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        self.synchronize()?;
        if bytes == 0 {
            Ok(())
        } else {
            self.0.gpu.enter(enqueue).and_then(|()| self.synchronize())
        }
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: it fills one integer.
        self.0.gpu.enter(|driver| unsafe {
            call!(driver, driver.common.capture_status, self.0.handle(), &mut status)
        })?;
        Ok(status != 0)
    }
}

/// Captured work.
pub struct Graph(Owned);

impl Graph {
    /// Puts the work on `stream`.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are live.
        self.0.gpu.enter(|driver| unsafe {
            call!(driver, driver.common.launch_graph, self.0.handle(), stream.0.handle())
        })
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
            (handle(self.function), stream.0.handle(), std::ptr::null_mut());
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

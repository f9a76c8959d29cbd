//! A GPU's memory and streams.

use symcoll_core::Result;
use symcoll_device::loader::{Handle, handle};
use symcoll_device::{Allocation, Device, Export, IpcHandle, Replay, Stream, call};

use crate::Gpu;
use crate::compiler::digest;
use crate::driver::{self, Driver, Own, constants};
use crate::resources::Owned;

impl Device for Gpu {
    fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    fn id(&self) -> u64 {
        u128::from_ne_bytes(digest(&self.bus_id)) as u64
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        self.memory(bytes, false).map(allocation)
    }

    fn share(&'static self, bytes: usize, _: &[u64]) -> Result<(Allocation, IpcHandle)> {
        let (memory, mut exported) = (self.memory(bytes, true)?, driver::IpcHandle([0; 64]));
        // SAFETY: it fills one handle.
        self.enter(|driver| unsafe {
            call!(driver, driver.common.export, &mut exported, memory.handle())
        })?;
        Ok((allocation(memory), exported.0))
    }

    fn import(&'static self, export: &Export) -> Result<Allocation> {
        // SAFETY: it fills one address.
        let import = |driver: &Driver, address: &mut Handle| unsafe {
            call!(
                driver,
                driver.common.import,
                address,
                driver::IpcHandle(export.ticket),
                constants::LAZY_PEER_ACCESS
            )
        };
        Owned::create(self, |api| api.close_import, import).map(allocation)
    }

    /// Memory that was imported, and is on a device that this process has not opened, enables it itself.
    fn enable_access(&self, peer: u64) -> Result<()> {
        let is_peer = |gpu: &&Self| {
            gpu.id() == peer
                && gpu.ordinal != self.ordinal
                && gpu.driver.vendor == self.driver.vendor
        };
        let Some(peer) = Self::opened().into_iter().find(is_peer) else { return Ok(()) };
        // SAFETY: the context is a live one.
        self.enter(|driver| unsafe {
            let (name, status) = match &driver.own {
                Own::Hip(hip) => (hip.enable_peer.name, (hip.enable_peer.call)(peer.ordinal, 0)),
                Own::Cuda(cuda) => {
                    (cuda.enable_peer.name, (cuda.enable_peer.call)(handle(peer.context), 0))
                }
            };
            if status == constants::PEER_ALREADY_ENABLED {
                Ok(())
            } else {
                driver.check(name, status)
            }
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.enter(|driver| unsafe { call!(driver, driver.common.synchronize) })
    }

    fn stream(&'static self) -> Result<Stream> {
        // SAFETY: the call fills one handle, which is a stream until its owner is dropped.
        unsafe {
            let create = |driver: &Driver, stream: &mut Handle| {
                call!(driver, driver.common.create_stream, stream, constants::NON_BLOCKING_STREAM)
            };
            let stream = Owned::create(self, |api| api.destroy_stream, create)?;
            Ok(Stream::new(self, stream.handle().addr(), stream))
        }
    }

    fn drain(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        self.enter(|driver| unsafe {
            call!(driver, driver.common.synchronize_stream, handle(stream.raw()))
        })
    }

    fn is_idle(&self, stream: &Stream) -> Result<bool> {
        self.enter(|driver| {
            let query = driver.common.query_stream;
            // SAFETY: the stream is live.
            match unsafe { (query.call)(handle(stream.raw())) } {
                constants::NOT_READY => Ok(false),
                status => driver.check(query.name, status).map(|()| true),
            }
        })
    }

    fn is_capturing(&self, stream: &Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: it fills one integer.
        self.enter(|driver| unsafe {
            call!(driver, driver.common.capture_status, handle(stream.raw()), &mut status)
        })?;
        Ok(status != 0)
    }

    /// An event would become part of a capture, which has run nothing yet.
    fn order(&'static self, earlier: &Stream, later: &Stream) -> Result<()> {
        if self.is_capturing(earlier)? {
            return Ok(());
        }
        // SAFETY: both streams are live, and an event may be destroyed while it is waited for.
        unsafe {
            let create = |driver: &Driver, event: &mut Handle| {
                call!(driver, driver.common.create_event, event, constants::UNTIMED_EVENT)
            };
            let event = Owned::create(self, |api| api.destroy_event, create)?;
            self.enter(|driver| {
                call!(driver, driver.common.record_event, event.handle(), handle(earlier.raw()))?;
                call!(driver, driver.common.wait_event, handle(later.raw()), event.handle(), 0)
            })
        }
    }

    fn upload(&self, target: u64, source: &[u8], stream: &Stream) -> Result<()> {
        let (target, bytes) = (handle(target as usize), source.len());
        // SAFETY: the driver checks the device's side, and the copy ends before the borrow does.
        self.finish(stream, |driver, stream| unsafe {
            call!(driver, driver.common.upload, target, source.as_ptr().cast(), bytes, stream)
        })
    }

    fn download(&self, target: &mut [u8], source: u64, stream: &Stream) -> Result<()> {
        let (source, bytes) = (handle(source as usize), target.len());
        // SAFETY: as above.
        self.finish(stream, |driver, stream| unsafe {
            call!(driver, driver.common.download, target.as_mut_ptr().cast(), source, bytes, stream)
        })
    }

    fn zero(&self, target: u64, bytes: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the driver checks the addresses.
        self.finish(stream, |driver, stream| unsafe {
            call!(driver, driver.common.fill, handle(target as usize), 0, bytes, stream)
        })
    }

    fn capture(
        &'static self,
        stream: &Stream,
        enqueue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Replay> {
        let stream = handle(stream.raw());
        // SAFETY: the streams are live, and each call fills at most one handle.
        unsafe {
            self.enter(|driver| {
                call!(driver, driver.common.begin_capture, stream, constants::RELAXED_CAPTURE)
            })?;
            let enqueued = enqueue();
            let end = |driver: &Driver, graph: &mut Handle| {
                call!(driver, driver.common.end_capture, stream, graph)
            };
            let graph = enqueued.and(Owned::create(self, |api| api.destroy_graph, end))?;
            let instantiate = |driver: &Driver, instance: &mut Handle| {
                call!(driver, driver.common.instantiate, instance, graph.handle(), 0)
            };
            let instance = Owned::create(self, |api| api.destroy_instance, instantiate)?;
            self.enter(|driver| {
                call!(driver, driver.common.upload_graph, instance.handle(), stream)
            })?;
            Ok(Box::new(move |stream| {
                self.enter(|driver| {
                    call!(
                        driver,
                        driver.common.launch_graph,
                        instance.handle(),
                        handle(stream.raw())
                    )
                })
            }))
        }
    }
}

impl Gpu {
    /// If `is_shared`, other devices see its changes while kernels run.
    fn memory(&'static self, bytes: usize, is_shared: bool) -> Result<Owned> {
        // SAFETY: each call fills one address.
        let allocate = |driver: &Driver, address: &mut Handle| unsafe {
            match &driver.own {
                Own::Hip(hip) if is_shared => {
                    call!(
                        driver,
                        hip.allocate_coherent,
                        address,
                        bytes,
                        constants::HIP_FINE_GRAINED
                    )
                }
                _ => call!(driver, driver.common.allocate, address, bytes.max(1)),
            }
        };
        Owned::create(self, |api| api.free, allocate).map_err(|error| self.lacking(bytes, error))
    }

    fn finish(
        &self,
        stream: &Stream,
        enqueue: impl FnOnce(&Driver, Handle) -> Result<()>,
    ) -> Result<()> {
        self.enter(|driver| enqueue(driver, handle(stream.raw()))).and_then(|()| self.drain(stream))
    }
}

fn allocation(memory: Owned) -> Allocation {
    Allocation::new(memory.handle().addr() as u64, memory)
}

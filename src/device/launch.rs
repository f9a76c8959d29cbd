//! Launching the library's kernels.

use bytemuck::{Pod, bytes_of};
use symcoll_gpu::layout::{self, THREADS};

use super::{DeviceTeam, Stream};
use crate::{DType, Error, Result};

/// The parameters of one of the library's kernels, in which every address has been checked.
pub(super) enum Launch<'a> {
    Collective(&'a layout::Program, DType, usize),
    Transfer(&'a layout::Transfer, usize),
    Atomic(&'a layout::Atomic),
    Query(&'a layout::Query),
}

impl DeviceTeam {
    /// A stream of the program's own, such as a framework's current one.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of this team's device, or zero for the default one, and stay so until
    /// the team has made a collective call on another.
    pub unsafe fn borrow_stream(&self, raw: usize) -> Stream {
        // SAFETY: the caller vouches for it.
        unsafe { Stream::borrow(self.gpu, raw) }
    }

    pub(super) fn launch(&self, launch: Launch, stream: &Stream) -> Result<()> {
        fn after<'a>(context: &'a layout::Context, call: &'a impl Pod) -> Vec<&'a [u8]> {
            vec![bytes_of(context), bytes_of(call)]
        }
        self.check()?;
        if stream.gpu().ordinal() != self.gpu.ordinal() {
            return Err(Error::Invalid("the stream belongs to another device".into()));
        }
        let (library, context) = (self.gpu.library()?, &self.context());
        let (kernel, blocks, threads, arguments) = match launch {
            Launch::Collective(program, dtype, lanes) => {
                (&library.collectives[dtype as usize], lanes, THREADS, vec![bytes_of(program)])
            }
            Launch::Transfer(call, blocks) => {
                (&library.transfer, blocks, THREADS, after(context, call))
            }
            Launch::Atomic(call) => (&library.atomic, 1, 1, after(context, call)),
            Launch::Query(call) => (&library.query, 1, 1, after(context, call)),
        };
        // SAFETY: these are the kernel's parameters. Their addresses come from slices, or from the
        // heap, whose memory is freed or reused only once the device is idle.
        let launched = unsafe { kernel.launch(blocks as u32, threads as u32, &arguments, stream) };
        // Peers would wait for a kernel that never ran.
        launched.inspect_err(|error| self.abort(&error.to_string()))
    }
}

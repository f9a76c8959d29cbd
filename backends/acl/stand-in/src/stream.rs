//! Streams, and waiting for them.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};

use crate::call::{Failure, Out, Result, STREAM_CONTEXT, answer, call, call_always, require};
use crate::device::{self, DEVICES, Device};
use crate::failure;
use crate::queue::Queue;
use crate::registry::{Handle, Registry};

static STREAMS: Registry<Stream> = Registry::new("stream");
static DEFAULTS: [OnceLock<Stream>; DEVICES] = [const { OnceLock::new() }; DEVICES];

#[derive(Clone)]
pub struct Stream {
    pub device: Device,
    pub queue: Arc<Queue>,
}

impl Stream {
    fn start(device: Device) -> Self {
        Self { device, queue: Queue::start() }
    }

    /// A stream of the current context. Null is its default stream.
    pub fn get(handle: Handle) -> Result<Self> {
        let device = device::current()?;
        if handle == 0 {
            return Ok(DEFAULTS[device].get_or_init(|| Self::start(device)).clone());
        }
        let stream = STREAMS.get(handle)?;
        if stream.device != device {
            let message =
                format!("the stream is device {}'s, but {device} is current", stream.device);
            return Err(Failure::violation(STREAM_CONTEXT, message));
        }
        Ok(stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtCreateStream(stream: Out<Handle>) -> c_int {
    call("aclrtCreateStream", || {
        answer(stream, || Ok(STREAMS.insert(Stream::start(device::current()?))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDestroyStream(stream: Handle) -> c_int {
    call_always("aclrtDestroyStream", || {
        require!(Stream::get(stream)?.queue.is_drained(), "the stream has not been synchronized");
        STREAMS.remove(stream)?.queue.close();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSynchronizeStream(stream: Handle) -> c_int {
    call_always("aclrtSynchronizeStream", || {
        Stream::get(stream)?.queue.drain();
        failure::task_outcome()
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSynchronizeDevice() -> c_int {
    call_always("aclrtSynchronizeDevice", || {
        let device = device::current()?;
        for stream in STREAMS.all().iter().chain(DEFAULTS[device].get()) {
            if stream.device == device {
                stream.queue.drain();
            }
        }
        failure::task_outcome()
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclmdlRICaptureGetInfo(
    stream: Handle,
    status: Out<c_int>,
    model: Out<Handle>,
) -> c_int {
    call("aclmdlRICaptureGetInfo", || {
        require!(stream != 0, "this call does not take null for the default stream");
        require!(status.is_some() || model.is_some(), "both pointers for results are null");
        Stream::get(stream)?;
        if let Some(status) = status {
            status.write(std::env::var_os("STAND_IN_CAPTURING").is_some().into());
        }
        if let Some(model) = model {
            model.write(0);
        }
        Ok(())
    })
}

/// The stand-in captures nothing, so every thread is in the default mode.
#[unsafe(no_mangle)]
extern "C" fn aclmdlRICaptureThreadExchangeMode(mode: Out<c_int>) -> c_int {
    call("aclmdlRICaptureThreadExchangeMode", || answer(mode, || Ok(0)))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtStreamQuery(stream: Handle, status: Out<c_int>) -> c_int {
    call("aclrtStreamQuery", || {
        answer(status, || Ok((!Stream::get(stream)?.queue.is_drained()).into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> c_int {
    static SET: Mutex<Vec<Arc<Queue>>> = Mutex::new(Vec::new());
    call("aclrtSetStreamFailureMode", || {
        let (queue, mut set) = (Stream::get(stream)?.queue, SET.lock().unwrap());
        require!(mode <= 1, "{mode} is not a failure mode");
        let is_new = !set.iter().any(|other| Arc::ptr_eq(other, &queue));
        require!(is_new, "a stream's mode may be set only once");
        set.push(queue);
        (mode == 1).then(failure::stop_on_failure);
        Ok(())
    })
}

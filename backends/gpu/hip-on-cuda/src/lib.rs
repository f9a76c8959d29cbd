//! Lets symcoll's HIP driver code run on an NVIDIA GPU, for tests.
//!
//! Put it on the library path as `libamdhip64.so.7` and `libhiprtc.so.7`. Where HIP's flags and
//! constants differ from CUDA's, it insists on HIP's and translates them.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;

type Pointer = *mut c_void;

#[repr(C)]
struct IpcHandle([u8; 64]);

const INVALID_VALUE: c_int = 1;
const NOT_FOUND: c_int = 500;

static LIBRARIES: LazyLock<Vec<Library>> = LazyLock::new(|| {
    let names =
        ["libcuda.so.1", "libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"];
    // SAFETY: NVIDIA's libraries do nothing unsound as they load.
    names.into_iter().filter_map(|name| unsafe { Library::new(name) }.ok()).collect()
});

thread_local!(static DEVICE: Cell<c_int> = const { Cell::new(0) });

/// Calls CUDA's function, whose parameters have the types given.
macro_rules! cuda {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        static FUNCTION: LazyLock<Option<unsafe extern "C" fn($($type),*) -> c_int>> = LazyLock::new(|| {
            // SAFETY: the types are those of CUDA's headers.
            LIBRARIES.iter().find_map(|library| unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol))
        });
        match *FUNCTION {
            // SAFETY: HIP's caller has made the promises that CUDA needs.
            Some(function) => unsafe { function($($argument),*) },
            None => NOT_FOUND,
        }
    }};
}

macro_rules! export {
    ($($hip:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $hip($($argument: $type),*) -> c_int $body
    )*};
}

macro_rules! forward {
    ($($hip:ident = $cuda:ident($($argument:ident: $type:ty),*);)*) => {
        export! {$($hip($($argument: $type),*) { cuda!($cuda($($argument => $type),*)) })*}
    };
}

fn context(device: c_int) -> Pointer {
    let mut context = std::ptr::null_mut();
    cuda!(cuDevicePrimaryCtxRetain(&mut context => *mut Pointer, device => c_int));
    context
}

fn attribute(attribute: c_int) -> c_int {
    let mut value = 0;
    cuda!(cuDeviceGetAttribute(&mut value => *mut c_int, attribute => c_int, DEVICE.get() => c_int));
    value
}

export! {
    hipSetDevice(device: c_int) {
        DEVICE.set(device);
        cuda!(cuCtxSetCurrent(context(device) => Pointer))
    }
    // In HIP every thread has a device from the start.
    hipGetDevice(device: &mut c_int) {
        *device = DEVICE.get();
        let mut current = std::ptr::null_mut();
        cuda!(cuCtxGetCurrent(&mut current => *mut Pointer));
        if current.is_null() { cuda!(cuCtxSetCurrent(context(*device) => Pointer)) } else { 0 }
    }
    hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) {
        cuda!(cuCtxEnablePeerAccess(context(peer) => Pointer, flags => c_uint))
    }
    hipDeviceGetAttribute(value: &mut c_int, which: c_int, _device: c_int) {
        *value = attribute(16);
        if which == 63 { 0 } else { INVALID_VALUE }
    }
    hipExtMallocWithFlags(address: Pointer, bytes: usize, flags: c_uint) {
        if matches!(flags, 1 | 3) { cuda!(cuMemAlloc_v2(address => Pointer, bytes => usize)) } else { INVALID_VALUE }
    }
    hipHostMalloc(address: Pointer, bytes: usize, flags: c_uint) {
        let is_coherent = flags & 0x4000_0000 != 0;
        if is_coherent { cuda!(cuMemHostAlloc(address => Pointer, bytes => usize, flags & 3 => c_uint)) } else { INVALID_VALUE }
    }
    // Like hiprtc, this builds for the current device.
    hiprtcCompileProgram(program: Pointer, _count: c_int, _options: Pointer) {
        let target = CString::new(format!("-arch=sm_{}{}", attribute(75), attribute(76))).unwrap_or_default();
        let options = [c"-std=c++17".as_ptr(), c"--fmad=false".as_ptr(), c"-default-device".as_ptr(), target.as_ptr()];
        cuda!(nvrtcCompileProgram(program => Pointer, 4 => c_int, options.as_ptr() => *const *const c_char))
    }
}

forward! {
    hipInit = cuInit(flags: c_uint);
    hipGetDeviceCount = cuDeviceGetCount(count: Pointer);
    hipDeviceGetName = cuDeviceGetName(name: Pointer, length: c_int, device: c_int);
    hipDeviceGetPCIBusId = cuDeviceGetPCIBusId(id: Pointer, length: c_int, device: c_int);
    hipDrvGetErrorString = cuGetErrorString(error: c_int, text: Pointer);
    hipDeviceSynchronize = cuCtxSynchronize();
    hipMalloc = cuMemAlloc_v2(address: Pointer, bytes: usize);
    hipFree = cuMemFree_v2(address: Pointer);
    hipHostFree = cuMemFreeHost(address: Pointer);
    hipIpcGetMemHandle = cuIpcGetMemHandle(handle: Pointer, address: Pointer);
    hipIpcOpenMemHandle = cuIpcOpenMemHandle_v2(address: Pointer, handle: IpcHandle, flags: c_uint);
    hipIpcCloseMemHandle = cuIpcCloseMemHandle(address: Pointer);
    hipMemcpyHtoDAsync = cuMemcpyHtoDAsync_v2(to: Pointer, from: Pointer, bytes: usize, stream: Pointer);
    hipMemcpyDtoHAsync = cuMemcpyDtoHAsync_v2(to: Pointer, from: Pointer, bytes: usize, stream: Pointer);
    hipMemsetD8Async = cuMemsetD8Async(to: Pointer, byte: u8, bytes: usize, stream: Pointer);
    hipStreamCreateWithFlags = cuStreamCreate(stream: Pointer, flags: c_uint);
    hipStreamDestroy = cuStreamDestroy_v2(stream: Pointer);
    hipStreamSynchronize = cuStreamSynchronize(stream: Pointer);
    hipStreamQuery = cuStreamQuery(stream: Pointer);
    hipStreamIsCapturing = cuStreamIsCapturing(stream: Pointer, status: Pointer);
    hipStreamBeginCapture = cuStreamBeginCapture_v2(stream: Pointer, mode: c_int);
    hipStreamEndCapture = cuStreamEndCapture(stream: Pointer, graph: Pointer);
    hipGraphInstantiateWithFlags = cuGraphInstantiateWithFlags(instance: Pointer, graph: Pointer, flags: u64);
    hipGraphUpload = cuGraphUpload(instance: Pointer, stream: Pointer);
    hipGraphLaunch = cuGraphLaunch(instance: Pointer, stream: Pointer);
    hipGraphDestroy = cuGraphDestroy(graph: Pointer);
    hipGraphExecDestroy = cuGraphExecDestroy(instance: Pointer);
    hipEventCreateWithFlags = cuEventCreate(event: Pointer, flags: c_uint);
    hipEventDestroy = cuEventDestroy_v2(event: Pointer);
    hipEventRecord = cuEventRecord(event: Pointer, stream: Pointer);
    hipStreamWaitEvent = cuStreamWaitEvent(stream: Pointer, event: Pointer, flags: c_uint);
    hipModuleLoadData = cuModuleLoadData(module: Pointer, code: Pointer);
    hipModuleUnload = cuModuleUnload(module: Pointer);
    hipModuleGetFunction = cuModuleGetFunction(function: Pointer, module: Pointer, name: Pointer);
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor = cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Pointer, function: Pointer, threads: c_int, shared: usize);
    hipModuleLaunchKernel = cuLaunchKernel(function: Pointer, x: c_uint, y: c_uint, z: c_uint, width: c_uint, height: c_uint, depth: c_uint, shared: c_uint, stream: Pointer, arguments: Pointer, extra: Pointer);
    hiprtcVersion = nvrtcVersion(major: Pointer, minor: Pointer);
    hiprtcCreateProgram = nvrtcCreateProgram(program: Pointer, source: Pointer, name: Pointer, count: c_int, headers: Pointer, names: Pointer);
    hiprtcGetProgramLogSize = nvrtcGetProgramLogSize(program: Pointer, size: Pointer);
    hiprtcGetProgramLog = nvrtcGetProgramLog(program: Pointer, log: Pointer);
    hiprtcGetCodeSize = nvrtcGetCUBINSize(program: Pointer, size: Pointer);
    hiprtcGetCode = nvrtcGetCUBIN(program: Pointer, code: Pointer);
    hiprtcDestroyProgram = nvrtcDestroyProgram(program: Pointer);
}

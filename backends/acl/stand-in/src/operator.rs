//! The aclnn operators. `aclnnXGetWorkspaceSize` returns a single-use `aclOpExecutor`, and `aclnnX`
//! launches and frees it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::address_space::Span;
use crate::arithmetic::{self, Cast, Operation, Type};
use crate::call::{Out, Result, answer, call, invalid, require};
use crate::device::{self, Device};
use crate::registry::{Handle, Registry};
use crate::stream::Stream;
use crate::tensor::TENSORS;

const TRUE_DIVISION: c_int = 0;
const TRUNCATING_DIVISION: c_int = 1;
/// CANN's API reference requires this alignment of a workspace within a larger allocation.
const WORKSPACE_ALIGNMENT: usize = 64;
/// What an operator in place asks for beyond room for its result.
const WORKSPACE_EXTRA: usize = 1024;

static EXECUTORS: Registry<OpExecutor> = Registry::new("executor, which runs only once");

#[derive(Clone, Copy)]
enum Kernel {
    Cast(Cast),
    InPlace(Operation, Type),
}

#[derive(Clone)]
struct OpExecutor {
    kernel: Kernel,
    device: Device,
    /// Handles, since the tensors must last until the second call.
    target: Handle,
    source: Handle,
    workspace_bytes: usize,
    is_repeatable: Arc<AtomicBool>,
}

impl OpExecutor {
    fn cast(source: Handle, element: c_int, target: Handle) -> Result<Self> {
        let (device, from, to) = (device::current()?, TENSORS.get(source)?, TENSORS.get(target)?);
        require!(Type::from_code(element)? == to.element, "the output has another type");
        require!(from.count == to.count, "{} elements cannot become {}", from.count, to.count);
        let cast = arithmetic::cast(from.element, to.element).ok_or_else(|| {
            invalid!("the stand-in does not cast {:?} to {:?}", from.element, to.element)
        })?;
        let kernel = Kernel::Cast(cast);
        Ok(Self {
            kernel,
            device,
            target,
            source,
            workspace_bytes: 0,
            is_repeatable: Arc::default(),
        })
    }

    fn in_place(operation: Operation, target: Handle, source: Handle) -> Result<Self> {
        let (device, this, other) =
            (device::current()?, TENSORS.get(target)?, TENSORS.get(source)?);
        let (element, count) = (this.element, this.count);
        require!(element == other.element, "the stand-in does not promote types");
        require!(
            [1, count].contains(&other.count),
            "{} elements do not match {count}",
            other.count
        );
        let bitwise = matches!(operation, Operation::And | Operation::Or | Operation::Xor);
        require!(!bitwise || element == Type::I32, "{operation:?} does not take {element:?}");
        // The vendor's operators may build their result aside, and then copy it back.
        let workspace_bytes = this.bytes().saturating_add(WORKSPACE_EXTRA);
        let kernel = Kernel::InPlace(operation, element);
        Ok(Self { kernel, device, target, source, workspace_bytes, is_repeatable: Arc::default() })
    }

    fn division(target: Handle, source: Handle, mode: c_int) -> Result<Self> {
        let element = TENSORS.get(target)?.element;
        let known = matches!(
            (element, mode),
            (Type::F32, TRUE_DIVISION) | (Type::I32, TRUNCATING_DIVISION)
        );
        require!(known, "the stand-in does not divide {element:?} in mode {mode}");
        Self::in_place(Operation::Divide, target, source)
    }

    fn operation(&self) -> Option<Operation> {
        match self.kernel {
            Kernel::Cast(_) => None,
            Kernel::InPlace(operation, _) => Some(operation),
        }
    }

    fn submit(self, workspace: usize, given: usize, stream: Handle) -> Result {
        let Stream { device, queue } = Stream::get(stream)?;
        require!(device == self.device, "it was planned on device {}, not {device}", self.device);
        let target = TENSORS.get(self.target)?.span(device)?;
        let source = TENSORS.get(self.source)?.span(device)?;
        let identical = (target.pointer(), target.bytes) == (source.pointer(), source.bytes);
        require!(identical || !target.overlaps(&source), "the tensors overlap in part");

        let needed = self.workspace_bytes;
        require!(given >= needed, "the workspace has {given} bytes, but {needed} are needed");
        let workspace = (needed != 0)
            .then(|| Span::local(device, workspace, needed, WORKSPACE_ALIGNMENT))
            .transpose()?;
        let overlaps = |it: &Span| it.overlaps(&target) || it.overlaps(&source);
        require!(!workspace.as_ref().is_some_and(overlaps), "the workspace overlaps a tensor");

        queue.submit(move || {
            if let Some(workspace) = &workspace {
                // Overwrites the workspace, to catch a caller that keeps anything else there.
                // SAFETY: the span keeps that many bytes mapped.
                unsafe { workspace.pointer().write_bytes(0, workspace.bytes) };
            }
            match self.kernel {
                Kernel::Cast(cast) => cast(&target, &source),
                Kernel::InPlace(operation, element) => {
                    arithmetic::combine(operation, element, &target, &source)
                }
            }
        });
        Ok(())
    }
}

/// The stand-in cannot repeat an executor. Marking one repeatable only permits
/// `aclDestroyAclOpExecutor`.
#[unsafe(no_mangle)]
extern "C" fn aclSetAclOpExecutorRepeatable(executor: Handle) -> c_int {
    call("aclSetAclOpExecutorRepeatable", || {
        EXECUTORS.get(executor).map(|it| it.is_repeatable.store(true, Relaxed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclDestroyAclOpExecutor(executor: Handle) -> c_int {
    call("aclDestroyAclOpExecutor", || {
        require!(
            EXECUTORS.remove(executor)?.is_repeatable.load(Relaxed),
            "the executor is not repeatable"
        );
        Ok(())
    })
}

fn plan(
    name: &'static str,
    workspace_bytes: Out<usize>,
    handle: Out<Handle>,
    make: impl FnOnce() -> Result<OpExecutor>,
) -> c_int {
    call(name, || {
        let executor = make()?;
        answer(workspace_bytes, || Ok(executor.workspace_bytes))?;
        answer(handle, || Ok(EXECUTORS.insert(executor)))
    })
}

/// Exports the second call of each operator. A cast has no operation.
macro_rules! launchers {
    ($($name:ident: $operation:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(workspace: usize, bytes: usize, executor: Handle, stream: Handle) -> c_int {
            // Even a call that fails uses its executor up.
            let executor = EXECUTORS.remove(executor);
            call(stringify!($name), || {
                let executor = executor?;
                require!(executor.operation() == $operation, "the executor is another operator's");
                executor.submit(workspace, bytes, stream)
            })
        }
    )*};
}

launchers! {
    aclnnCast: None;
    aclnnInplaceMul: Some(Operation::Multiply);
    aclnnInplaceDivMod: Some(Operation::Divide);
    aclnnInplaceBitwiseAndTensor: Some(Operation::And);
    aclnnInplaceBitwiseOrTensor: Some(Operation::Or);
    aclnnInplaceBitwiseXorTensor: Some(Operation::Xor);
}

/// Exports the first call of each operator that takes two tensors and nothing more.
macro_rules! planners {
    ($($name:ident: $operation:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(target: Handle, other: Handle, bytes: Out<usize>, executor: Out<Handle>) -> c_int {
            plan(stringify!($name), bytes, executor, || OpExecutor::in_place($operation, target, other))
        }
    )*};
}

planners! {
    aclnnInplaceMulGetWorkspaceSize: Operation::Multiply;
    aclnnInplaceBitwiseAndTensorGetWorkspaceSize: Operation::And;
    aclnnInplaceBitwiseOrTensorGetWorkspaceSize: Operation::Or;
    aclnnInplaceBitwiseXorTensorGetWorkspaceSize: Operation::Xor;
}

#[unsafe(no_mangle)]
extern "C" fn aclnnCastGetWorkspaceSize(
    source: Handle,
    element: c_int,
    target: Handle,
    bytes: Out<usize>,
    executor: Out<Handle>,
) -> c_int {
    plan("aclnnCastGetWorkspaceSize", bytes, executor, || OpExecutor::cast(source, element, target))
}

#[unsafe(no_mangle)]
extern "C" fn aclnnInplaceDivModGetWorkspaceSize(
    target: Handle,
    other: Handle,
    mode: c_int,
    bytes: Out<usize>,
    executor: Out<Handle>,
) -> c_int {
    let make = || OpExecutor::division(target, other, mode);
    plan("aclnnInplaceDivModGetWorkspaceSize", bytes, executor, make)
}

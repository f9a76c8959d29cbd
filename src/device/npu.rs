//! A team's calls on an NPU: the usual algorithms, whose steps become copies and waits on a stream.

use std::sync::Arc;

use symcoll_acl::{CHUNK, Collective, Member, Npu, STAGING};
use symcoll_collectives::select::Table;
use symcoll_device::calls::OneSided;
use symcoll_device::{Operation, Stream};

use super::heap::{AllocationGuard, Heap, agree};
use super::runner::{LaunchArguments, Runner, Target};
use crate::{Context, Result, Team};

/// What an NPU copies in the time of one more meeting, in bytes.
const SYNC_COST: usize = 512 << 10;

pub(super) struct NpuRunner {
    member: Member,
    context: Context,
    table: Table,
    _staging: AllocationGuard,
}

impl NpuRunner {
    pub fn new(npu: &'static Npu, host: &Team, heap: &mut Heap) -> Result<Self> {
        let (staging, _staging) = heap.staging(host, STAGING)?;
        let lock = host.lock()?;
        let exclusively = Box::new(move |work: &mut dyn FnMut() -> Result<()>| {
            lock.acquire().and_then(|_held| work())
        });
        let member = agree(host, Member::new(npu, Arc::clone(&host.group), staging, exclusively))?;
        let table =
            Table::with_sync_cost(SYNC_COST, CHUNK, host.group.job().platform.forced, host.size());
        Ok(Self { member, context: host.context(), table, _staging })
    }
}

impl Runner for NpuRunner {
    fn collective(
        &self,
        &LaunchArguments { call, number, ref buffers, host, descriptors, stream }: &LaunchArguments,
    ) -> Result<()> {
        let collective = Collective {
            kind: call.signature.kind(),
            number,
            reduction: call.collective.op().map(|op| (call.dtype, op)),
            buffers: buffers.each_ref().map(|buffer| buffer.start),
            descriptors,
            sync: &|own| host.exchange(call.signature, own),
        };
        let plan = self.table.plan(call);
        self.member.collective(&collective, stream, |executor| {
            symcoll_collectives::run(executor, call, plan)
        })
    }

    fn one_sided(&self, call: &OneSided, _: Target, stream: &Stream) -> Result<()> {
        self.member.one_sided(call, stream)
    }

    fn check(&self) -> Result<()> {
        self.context.check()
    }

    fn operations(&self) -> Vec<Operation> {
        self.member.operations()
    }
}

//! How much memory this process could still get.

use std::path::Path;
use std::{fs, io};

/// A limit on memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The limit.
    pub total: usize,
    /// What is free, or could be freed.
    pub available: usize,
}

/// The host's memory, or its control groups' limits where those are tighter.
pub fn budget() -> Budget {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let bytes = |name| field(&info, name).map_or(usize::MAX, |kibibytes| kibibytes << 10);
    let host = Budget { total: bytes("MemTotal:"), available: bytes("MemAvailable:") };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    groups.lines().flat_map(group_budgets).fold(host, |least, budget| Budget {
        total: least.total.min(budget.total),
        available: least.available.min(budget.available),
    })
}

/// Refuses a demand for `total` bytes, of which `remaining` have yet to be taken.
pub(crate) fn check(total: usize, remaining: usize) -> io::Result<()> {
    let budget = budget();
    if total > budget.total || remaining > budget.available {
        let available = budget.available;
        return Err(io::Error::other(format!(
            "its team needs {total}, and {available} are available"
        )));
    }
    Ok(())
}

/// The limits of the group on one line of `/proc/self/cgroup`, and of the groups above it.
fn group_budgets(line: &str) -> Vec<Budget> {
    let (root, [limit, usage, cache], group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => {
            ("/sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file"], group)
        }
        [_, "memory", group] => (
            "/sys/fs/cgroup/memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            group,
        ),
        _ => return Vec::new(),
    };
    let budget = |group: &Path| {
        let read = |file| fs::read_to_string(Path::new(root).join(group).join(file)).ok();
        let number = |file| read(file)?.trim().parse::<usize>().ok();
        let total = number(limit)?;
        let used = number(usage)?.saturating_sub(field(&read("memory.stat")?, cache)?);
        Some(Budget { total, available: total.saturating_sub(used) })
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(budget).collect()
}

fn field(table: &str, name: &str) -> Option<usize> {
    table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

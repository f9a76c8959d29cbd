//! Cores and caches.

use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use symcoll_core::parse_size;

/// The cores on which this thread may run.
pub fn allowed() -> Vec<usize> {
    let mask = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&core| mask.is_set(core) == Ok(true)).collect()
}

/// [`allowed`], ordered so that a socket's cores, and a core's threads, are next to each other.
pub fn by_neighbourhood() -> Vec<usize> {
    let number = |core: usize, name: &str| {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/{name}"));
        text.ok()?.trim().parse::<i64>().ok()
    };
    let mut cores = allowed();
    cores
        .sort_by_cached_key(|&core| (number(core, "physical_package_id"), number(core, "core_id")));
    cores
}

/// How many cores each rank has to itself, if each core is divided among the ranks that may run on
/// it.
pub fn shares(allowed: &[Vec<usize>]) -> Vec<f64> {
    let mut users = vec![0.0; CpuSet::count()];
    allowed.iter().flatten().for_each(|&core| users[core] += 1.0);
    // The margin keeps rounding from making three thirds less than one.
    let share =
        |cores: &Vec<usize>| cores.iter().map(|&core| 1.0 / users[core]).sum::<f64>() + 1e-6;
    allowed.iter().map(share).collect()
}

/// Bytes in a core's first-level data cache, and in the last cache that it reaches.
pub fn caches() -> (usize, usize) {
    let core = allowed().first().copied().unwrap_or(0);
    let size = |index: usize| {
        let path = format!("/sys/devices/system/cpu/cpu{core}/cache/index{index}/size");
        parse_size(&fs::read_to_string(path).ok()?).ok().filter(|&size| size > 0)
    };
    (size(0).unwrap_or(32 << 10), size(3).or_else(|| size(2)).unwrap_or(32 << 20))
}

#[cfg(test)]
mod tests {
    use super::shares;

    #[test]
    fn shared_cores_are_divided() {
        let whole =
            |masks: &[Vec<usize>]| Vec::from_iter(shares(masks).iter().map(|&s| s as usize));
        assert_eq!(whole(&[vec![0], vec![1]]), [1, 1]);
        assert_eq!(whole(&vec![vec![0, 1, 2]; 3]), [1, 1, 1]);
        assert_eq!(whole(&vec![vec![0, 1]; 3]), [0, 0, 0]);
        assert_eq!(whole(&[vec![0], vec![0, 1, 2]]), [0, 2]);
    }
}

//! This host's processor and memory, as far as this process may use them.

use std::fs;
use std::path::Path;

use procfs::process::Process;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// The CPUs that this process may run on, as a bit mask.
pub fn cpu_mask() -> Vec<u32> {
    let status = Process::myself().and_then(|process| process.status());
    status.ok().and_then(|status| status.cpus_allowed).unwrap_or(vec![1])
}

pub fn cpu_name() -> String {
    let name = CpuInfo::current().ok().and_then(|info| info.model_name(0).map(String::from));
    name.unwrap_or("CPU".into())
}

/// The time that all processors have been busy, and the time in all, in ticks since boot.
pub fn processor_ticks() -> Option<[u64; 2]> {
    let it = KernelStats::current().ok()?.total;
    let busy = it.user
        + it.nice
        + it.system
        + [it.irq, it.softirq, it.steal].iter().flatten().sum::<u64>();
    Some([busy, busy + it.idle + it.iowait.unwrap_or(0)])
}

pub fn total_memory() -> Option<u64> {
    Some(Meminfo::current().ok()?.mem_total)
}

/// The host's available memory, or less where a control group of this process allows less.
pub fn available_memory() -> Option<u64> {
    let groups =
        Process::myself().and_then(|process| process.cgroups()).map_or(Vec::new(), |it| it.0);
    let mut limits = vec![Meminfo::current().ok().and_then(|info| info.mem_available)];
    for group in groups {
        if group.hierarchy == 0 {
            let dir = format!("/sys/fs/cgroup{}", group.pathname);
            limits.extend(Path::new(&dir).ancestors().map(unused_in_cgroup_v2));
        } else if group.controllers.iter().any(|name| name == "memory") {
            // A container sees its own group at the root.
            limits.extend([group.pathname.as_str(), ""].map(unused_in_cgroup_v1));
        }
    }
    limits.into_iter().flatten().min()
}

/// The memory that a group has left. Cached files count as free, since they are given up on demand.
fn unused_in_cgroup_v2(dir: &Path) -> Option<u64> {
    let limit: u64 = fs::read_to_string(dir.join("memory.max")).ok()?.trim().parse().ok()?;
    Some(limit.saturating_sub(memory_stat(dir, "anon")?))
}

fn unused_in_cgroup_v1(group: &str) -> Option<u64> {
    let stat = |name| memory_stat(format!("/sys/fs/cgroup/memory{group}").as_ref(), name);
    Some(stat("hierarchical_memory_limit")?.saturating_sub(stat("total_rss")?))
}

fn memory_stat(cgroup: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The memory that this process holds, without mapped files.
pub fn resident_memory() -> Option<u64> {
    let pages = Process::myself().ok()?.statm().ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

/// The address space that is left under `ulimit -v`.
pub fn available_address_space() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    Some(limit.saturating_sub(Process::myself().ok()?.stat().ok()?.vsize))
}

/// How many processes the kernel has killed for want of memory, under any limit.
pub fn oom_kills() -> i64 {
    procfs::vmstat().ok().and_then(|counters| counters.get("oom_kill").copied()).unwrap_or(0)
}

//! What a process and its descendants have used so far.

use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub struct Usage {
    pub parent: u32,
    /// With that of the children that have been waited for, such as compilers.
    pub cpu_ns: u64,
    pub io_bytes: u64,
    pub resident: u64,
    pub is_suspended: bool,
}

/// By process id, for `roots` and every process below them.
#[cfg(target_os = "linux")]
pub fn usage_below(roots: &[u32]) -> BTreeMap<u32, Usage> {
    use procfs::WithCurrentSystemInfo;

    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let stats: Vec<_> = processes.filter_map(|it| it.stat().ok()).collect();
    let (mut found, mut pending) =
        (BTreeMap::new(), Vec::from_iter(roots.iter().map(|&pid| pid as i32)));
    while let Some(pid) = pending.pop() {
        let Some(stat) = stats.iter().find(|stat| stat.pid == pid) else { continue };
        let ticks = stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
        let io = procfs::process::Process::new(pid).and_then(|process| process.io());
        let usage = Usage {
            parent: stat.ppid as u32,
            cpu_ns: ticks * (1_000_000_000 / procfs::ticks_per_second()),
            io_bytes: io.map_or(0, |io| io.rchar + io.wchar + io.read_bytes),
            resident: stat.rss_bytes().get(),
            is_suspended: matches!(stat.state, 'T' | 't'),
        };
        if found.insert(pid as u32, usage).is_none() {
            pending.extend(stats.iter().filter(|it| it.ppid == pid).map(|child| child.pid));
        }
    }
    found
}

/// Without /proc, nothing is known.
#[cfg(not(target_os = "linux"))]
pub fn usage_below(_roots: &[u32]) -> BTreeMap<u32, Usage> {
    BTreeMap::new()
}

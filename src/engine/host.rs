//! This host's processor and memory, as far as this process may use them.

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// The CPUs that this process may run on, as the digits of a hexadecimal mask.
pub fn cpu_mask() -> Vec<u32> {
    let mask = field("/proc/self/status", "Cpus_allowed:").unwrap_or("1".into());
    mask.chars().filter_map(|digit| digit.to_digit(16)).collect()
}

pub fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    Some(
        text.lines()
            .find_map(|line| line.strip_prefix(name))?
            .trim_start_matches([':', ' ', '\t'])
            .into(),
    )
}

fn number(file: &str, name: &str) -> Option<u64> {
    field(file, name)?.split_whitespace().next()?.parse().ok()
}

pub fn cpu_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or("CPU".into())
}

/// The host's available memory, or less where a control group of this process allows less.
pub fn host_room() -> Option<u64> {
    let group = format!("/sys/fs/cgroup{}", field("/proc/self/cgroup", "0::").unwrap_or_default());
    let limited = std::path::Path::new(&group).ancestors().filter_map(|dir| {
        let read = |file, name| number(dir.join(file).to_str()?, name);
        // Cached files count as used, but give way.
        Some(read("memory.max", "")?.saturating_sub(read("memory.stat", "anon ")?))
    });
    // Version 1 of control groups; there a container sees its own group at the root.
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| Some(line.split_once(":memory:")?.1));
    let limited = limited.chain([own.unwrap_or_default(), ""].into_iter().filter_map(|group| {
        let read = |name| number(&format!("/sys/fs/cgroup/memory{group}/memory.stat"), name);
        Some(read("hierarchical_memory_limit ")?.saturating_sub(read("total_rss ")?))
    }));
    limited.chain(number("/proc/meminfo", "MemAvailable").map(|kib| kib << 10)).min()
}

/// What `ulimit -v` leaves.
pub fn address_room() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    Some(limit.saturating_sub(number("/proc/self/status", "VmSize")? << 10))
}

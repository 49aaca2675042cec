//! Whether this process may look into another, and what to do if it may not.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use procfs::process::Process;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::Failure;

const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";
const FROM_INSIDE: &str = "start the job with `dstop run`, or call `dstop.watch()` in it";

pub fn check_access(pid: u32) -> Result<(), Failure> {
    let status = Process::new(pid as i32).and_then(|process| process.status());
    let status = status.map_err(|_| {
        Failure::usage(format!("there is no process {pid}; `dstop ls` lists those of PyTorch"))
    })?;
    if status.tracerpid != 0 {
        let tracer = status.tracerpid;
        return Err(Failure::run(format!("process {tracer} is debugging {pid}; detach it first")));
    }
    // Opening this file takes the same right as ptrace.
    match File::open(format!("/proc/{pid}/mem")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let yama = fs::read_to_string(YAMA).ok().and_then(|text| text.trim().parse().ok());
            let why = refusal(pid, status.euid, geteuid().as_raw(), yama.unwrap_or(0));
            Err(Failure::run(format!("no permission to ptrace process {pid}: {why}")))
        }
        _ => Ok(()),
    }
}

fn refusal(pid: u32, owner: u32, user: u32, yama: u32) -> String {
    let sudo = format!("run `sudo \"$(which dstop)\" run --pid {pid}`");
    match yama {
        3.. => format!("kernel.yama.ptrace_scope is 3, which only a reboot undoes; {FROM_INSIDE}"),
        _ if user == 0 => format!(
            "root lacks CAP_SYS_PTRACE here; start the container with `--cap-add SYS_PTRACE`, or \
             {FROM_INSIDE}"
        ),
        _ if owner != user => format!("it belongs to user {owner}; be that user, or {sudo}"),
        1.. => format!(
            "kernel.yama.ptrace_scope is {yama}; {sudo}, or `sudo sysctl \
             kernel.yama.ptrace_scope=0` for all jobs. Without root, {FROM_INSIDE}"
        ),
        0 => format!(
            "it is not dumpable, has another group or more capabilities, or a security module \
             guards it, so this takes CAP_SYS_PTRACE; {sudo}, or {FROM_INSIDE}"
        ),
    }
}

/// Root becomes the process's owner, and keeps only the right to ptrace. The job can then reach the
/// run's socket, and the run's files are its owner's. Call this before any thread has started.
pub fn become_owner(pid: u32) -> Result<(), Failure> {
    let status = Process::new(pid as i32).and_then(|process| process.status());
    let Some(owner) = status.ok().filter(|it| geteuid().is_root() && it.euid != 0) else {
        return Ok(());
    };
    let (user, group) = (Uid::from_raw(owner.euid), Gid::from_raw(owner.egid));
    let groups: Vec<_> = owner.groups.iter().map(|&it| Gid::from_raw(it as _)).collect();
    let change = || {
        thread::set_keep_capabilities(true)?;
        thread::set_thread_groups(&groups)?;
        thread::set_thread_res_gid(group, group, group)?;
        thread::set_thread_res_uid(user, user, user)?;
        let kept = thread::capabilities(None)?.permitted & CapabilitySet::SYS_PTRACE;
        let inheritable = CapabilitySet::empty();
        thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable },
        )
    };
    change().map_err(|error| {
        Failure::run(format!("cannot become user {}, who owns process {pid}: {error}", owner.euid))
    })
}

/// Whether the process sees this file as dstop does, which it does not from another container.
pub fn shares_files(pid: u32, file: &std::path::Path) -> bool {
    let identity = |path: String| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let own = identity(file.display().to_string());
    own.is_some() && own == identity(format!("/proc/{pid}/root{}", file.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_refusal_names_its_cause_and_its_remedy() {
        for (owner, user, yama, cause, remedy) in [
            (7, 7, 1, "ptrace_scope is 1", "sysctl kernel.yama.ptrace_scope=0"),
            (7, 7, 3, "ptrace_scope is 3", "dstop.watch()"),
            (7, 8, 1, "belongs to user 7", "sudo"),
            (7, 0, 1, "lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE"),
            (7, 7, 0, "not dumpable", "run --pid 42"),
        ] {
            let said = super::refusal(42, owner, user, yama);
            assert!(said.contains(cause) && said.contains(remedy), "{said}");
        }
    }
}

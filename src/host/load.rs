//! Readings of the host's processors, memory and disk.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use super::resources::{available_memory, processor_ticks, total_memory};
use crate::protocol::{Event, HostReading};

const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(5);

/// Takes readings on a thread until `send` returns false. The disk is the one that holds `folder`.
pub fn watch(folder: PathBuf, send: impl Fn(Event) -> bool + Send + 'static) {
    thread::spawn(move || {
        let (mut before, mut interval) = (processor_ticks(), FIRST_INTERVAL);
        loop {
            thread::sleep(std::mem::replace(&mut interval, INTERVAL));
            let now = processor_ticks();
            let ticks = now.zip(std::mem::replace(&mut before, now));
            if !send(Event::Host(read(&folder, ticks))) {
                return;
            }
        }
    });
}

fn read(folder: &Path, ticks: Option<([u64; 2], [u64; 2])>) -> HostReading {
    let busy = ticks.and_then(|([busy, all], [busy_before, all_before])| {
        (100 * busy.saturating_sub(busy_before)).checked_div(all.saturating_sub(all_before))
    });
    let disk = rustix::fs::statvfs(folder).ok();
    HostReading {
        cpu_percent: busy.map(|percent| percent.min(100) as u32),
        memory_free: available_memory(),
        memory_total: total_memory(),
        disk_free: disk.as_ref().map(|it| it.f_bavail.saturating_mul(it.f_frsize)),
        disk_total: disk.as_ref().map(|it| it.f_blocks.saturating_mul(it.f_frsize)),
    }
}

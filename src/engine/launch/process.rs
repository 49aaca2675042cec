//! A rank's process, from its parent's side and from its own.

use std::io::{self, PipeReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::low_level::emulate_default_handler;

use crate::engine::train::{LAUNCH_VARIABLE, Launch, run_rank};
use crate::error::Failure;
use crate::host::process::{
    exit_of, ignores_signal, or_out_of_memory, receive_signals, this_program,
};
use crate::host::resources::oom_kills;
use crate::protocol::Exit;

/// A marker file beside the socket, which says that the parent is stopping the run cleanly.
const STOPPING: &str = "stopping";

/// A rank's child process, which is killed and reaped when this is dropped.
pub struct RankProcess {
    pub rank: u32,
    child: Child,
    oom_kills: i64,
}

impl RankProcess {
    /// Starts a rank, and returns it with its output. The rank dies with the calling thread.
    pub fn spawn(launch: &Launch) -> Result<(Self, PipeReader), Failure> {
        let rank = launch.rank;
        let spawn = || {
            let file = launch.socket.with_file_name(format!("rank-{rank}.json"));
            fs::write(&file, serde_json::to_vec(launch)?)?;
            let (output, writer) = io::pipe()?;
            let child = this_program()
                .env(LAUNCH_VARIABLE, file)
                // libtorch's profiler would log an error on every machine that has no GPU.
                .env("KINETO_LOG_LEVEL", std::env::var_os("KINETO_LOG_LEVEL").unwrap_or("6".into()))
                .stdin(Stdio::null())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .spawn()?;
            Ok((Self { rank, child, oom_kills: oom_kills() }, output))
        };
        spawn()
            .map_err(|error: io::Error| Failure::run(format!("cannot start rank {rank}: {error}")))
    }

    pub fn exit(&mut self) -> Option<Exit> {
        Some(or_out_of_memory(exit_of(self.child.try_wait().ok()??), self.oom_kills))
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}

/// Tells the ranks on this socket to ignore a stop signal, since the parent is handling it.
pub fn announce_stop(socket: &Path) {
    let _ = fs::write(socket.with_file_name(STOPPING), "");
}

/// If this process was started as a rank, runs the rank and exits.
pub fn run_if_rank() -> Result<(), Failure> {
    let Some(file) = env::var_os(LAUNCH_VARIABLE).map(PathBuf::from) else { return Ok(()) };
    // If the parent died before this call, its socket is closed, which also ends the rank.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    defer_to_parent(file.with_file_name(STOPPING));
    // A save that passes the limit on file size must fail as a write does, and not kill the rank.
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::<AtomicBool>::default());
    let read = || -> anyhow::Result<Launch> { Ok(serde_json::from_slice(&fs::read(&file)?)?) };
    run_rank(read().map_err(|error| {
        Failure::run(format!(
            "cannot read {}: {error}; {LAUNCH_VARIABLE} is dstop's own, so unset it",
            file.display()
        ))
    })?)
}

/// Ignores a stop signal if the parent got it too: terminals and schedulers signal a whole job, and
/// the step must still finish. A signal sent to this rank alone has its usual effect.
fn defer_to_parent(stopping: PathBuf) {
    let signals = receive_signals(&stop_signals());
    thread::spawn(move || {
        for signal in signals {
            thread::sleep(Duration::from_millis(1500));
            if !stopping.exists() {
                let _ = emulate_default_handler(signal);
            }
        }
    });
}

/// The signals on which a run finishes its step, saves and ends.
/// SIGHUP comes from a closed terminal, and SIGUSR1 from a scheduler ahead of the time limit.
/// Under `nohup`, SIGHUP stays ignored.
pub fn stop_signals() -> Vec<i32> {
    let hangup = Some(SIGHUP).filter(|&signal| !ignores_signal(std::process::id(), signal));
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
}

//! The process of any rank but 0: the rank's parent, and its stand-in for the supervisor.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, select, tick, unbounded};
use signal_hook::consts::SIGINT;

use super::pipe::Pipe;
use super::{Down, JobInfo, Join, RankEnvironment, Up, clock, poll_interval};
use crate::engine::job::Job;
use crate::engine::launch::process::{RankProcess, announce_stop, stop_signals};
use crate::engine::launch::{Preparing, prepare};
use crate::engine::train::{Launch, Prepared, out_of_memory};
use crate::error::{Failure, RunResult};
use crate::host::process::receive_signals;
use crate::protocol::{Event, Exit};
use crate::supervisor::lines::for_each_line;
use crate::transport::registry::{self, Claim, Registry};
use crate::transport::wire::{self, MESSAGE_LIMIT, Reader};

const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// How long a failed rank's member waits for rank 0 to say whose fault it was.
const RESULT_WAIT: Duration = Duration::from_secs(10);

struct Member {
    environment: RankEnvironment,
    job: Job,
    claim: Claim,
    up: Sender<Up>,
    /// The rank's connection, once it has made one.
    stream: Arc<OnceLock<UnixStream>>,
    job_info: Option<JobInfo>,
    preparing: Option<Preparing>,
    process: Option<RankProcess>,
    exit: Option<(Exit, Instant)>,
}

pub fn run(environment: RankEnvironment, job: Job) -> RunResult {
    let (claim, listener) = Registry::open()?.claim_unlisted()?;
    let signals = receive_signals(&stop_signals());
    // Bounded, so that a rank whose events are not taken drops samples, as it does on one host.
    let (up, up_queue) = bounded(256);
    let (down_sender, down) = unbounded();
    let (relay_environment, join) = (environment.clone(), Join::new(&job));
    thread::spawn(move || {
        if let Err(error) = relay(&relay_environment, join, &up_queue, &down_sender) {
            let lost = |_| Failure::run("lost contact with rank 0's host; its output may say why");
            let _ = down_sender.send(Err(error.downcast().unwrap_or_else(lost)));
        }
    });
    let stream = Arc::<OnceLock<_>>::default();
    listen(listener, stream.clone(), up.clone());
    let mut member = Member {
        environment,
        job,
        claim,
        up,
        stream,
        job_info: None,
        preparing: None,
        process: None,
        exit: None,
    };
    let (ticks, mut interrupted) = (tick(Duration::from_millis(100)), false);
    loop {
        select! {
            recv(down) -> message => match message.map_err(|_| Failure::run("the relay failed"))?? {
                // Only a host's first rank prints the error, since launchers merge the output.
                Down::End(Err(failure)) if member.environment.local_rank > 0 => {
                    return Err(Failure { message: String::new(), ..failure });
                }
                Down::End(ending) => return ending,
                Down::JobInfo(job_info) => {
                    member.job.run_dir = job_info.run_dir.clone();
                    member.job_info = Some(job_info);
                    member.preparing = Some(prepare(member.job.clone(), Arc::new(drop), || ()));
                }
                Down::RankCommand(command) => {
                    let _ = member.stream.get().map(|stream| wire::write(stream, &command));
                }
            },
            recv(signals) -> signal => {
                let at_once = signal == Ok(SIGINT) && std::mem::replace(&mut interrupted, true);
                announce_stop(&member.claim.socket);
                member.send(Up::Stop { at_once });
                if at_once || member.job_info.is_none() {
                    thread::sleep(poll_interval(member.environment.world) * 2);
                    return Err(Failure::run("interrupted"));
                }
            }
            recv(ticks) -> _ => member.poll()?,
        }
    }
}

impl Member {
    fn poll(&mut self) -> RunResult {
        if let Some(prepared) = self.preparing.as_ref().and_then(|it| it.try_recv().ok()) {
            self.preparing = None;
            if let Err(failure) = prepared.and_then(|prepared| self.spawn(prepared)) {
                let message = format!("rank {}: {failure}", self.environment.rank);
                self.send(Up::About(Event::Failed(Failure { message, ..failure })));
                self.note_exit(Exit::Code(1));
            }
        }
        if let Some(exit) = self.process.as_mut().and_then(RankProcess::exit) {
            self.process = None;
            self.note_exit(exit);
        }
        match self.exit {
            Some((exit, at)) if exit != Exit::Code(0) && at.elapsed() > RESULT_WAIT => {
                let rank = self.environment.rank;
                Err(Failure::run(format!("rank {rank} failed, and rank 0's host does not answer")))
            }
            _ => Ok(()),
        }
    }

    fn spawn(&mut self, prepared: Prepared) -> RunResult {
        let Some(job_info) = &self.job_info else { return Ok(()) };
        let (local, rendezvous) = self.environment.placement(job_info);
        let (socket, rank, job) =
            (self.claim.socket.clone(), self.environment.rank, self.job.clone());
        let launch = Launch { socket, rank, local, rendezvous, job, prepared };
        let (process, output) = RankProcess::spawn(&launch)?;
        self.process = Some(process);
        let up = self.up.clone();
        thread::spawn(move || {
            for_each_line(output, |line| {
                let events = out_of_memory(&line).into_iter().chain([Event::Log(line)]);
                events.for_each(|event| drop(up.send(Up::About(event))));
            })
        });
        Ok(())
    }

    fn note_exit(&mut self, exit: Exit) {
        self.exit = Some((exit, Instant::now()));
        self.send(Up::About(Event::Exited(exit)));
    }

    /// Sends without blocking, since the queue may be full and this thread must handle signals.
    fn send(&self, message: Up) {
        if let Err(error) = self.up.try_send(message) {
            let up = self.up.clone();
            thread::spawn(move || up.send(error.into_inner()).is_ok());
        }
    }
}

fn listen(listener: UnixListener, slot: Arc<OnceLock<UnixStream>>, up: Sender<Up>) {
    thread::spawn(move || {
        let Some(stream) = listener.incoming().flatten().find(registry::is_own) else { return };
        let mut reader = Reader::new(slot.get_or_init(|| stream), MESSAGE_LIMIT);
        while let Ok(Some(event)) = reader.read() {
            let _ = up.send(Up::FromSource(event));
        }
        let _ = up.send(Up::Closed);
    });
}

/// Relays messages through the store. It needs its own thread, since a network outage blocks it.
fn relay(
    environment: &RankEnvironment,
    mut join: Join,
    queue: &Receiver<Up>,
    down: &Sender<Result<Down, Failure>>,
) -> anyhow::Result<()> {
    let store = environment.store()?;
    join.ahead_ns = clock::measure(&store)?;
    store.set(&Join::key(environment.rank), &serde_json::to_vec(&join)?)?;
    let (mut outgoing, mut incoming) =
        (Pipe::new(&join.token, "up"), Pipe::new(&join.token, "down"));
    let mut last_alive = Instant::now();
    loop {
        for message in incoming.receive(&store)? {
            let is_last = matches!(message, Down::End(_));
            let _ = down.send(Ok(message));
            // The store goes away with rank 0, and libtorch prints a backtrace if it is asked then.
            if is_last {
                return Ok(());
            }
        }
        while outgoing.has_room() {
            match queue.try_recv() {
                Ok(message) => outgoing.push(&message)?,
                Err(_) if last_alive.elapsed() < KEEP_ALIVE => break,
                Err(_) => {
                    last_alive = Instant::now();
                    outgoing.push(&Up::Alive)?;
                }
            }
        }
        outgoing.flush(&store)?;
        thread::sleep(poll_interval(environment.world));
    }
}

//! The process of any rank but 0: the rank's parent, and its stand-in for the supervisor.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, select, tick, unbounded};
use signal_hook::consts::SIGINT;

use super::environment::JOIN_TIMEOUT;
use super::{Down, INVITATION_KEY, JobInfo, Join, PATIENCE, RankEnvironment, Up};
use crate::engine::job::Job;
use crate::engine::launch::process::{RankProcess, announce_stop, stop_signals};
use crate::engine::launch::{Preparing, prepare};
use crate::engine::train::{Launch, Prepared, out_of_memory};
use crate::error::{Failure, RunResult};
use crate::host::process::receive_signals;
use crate::protocol::{Event, Exit};
use crate::supervisor::lines::for_each_line;
use crate::text::say;
use crate::transport::registry::{self, Claim, Registry};
use crate::transport::relay::{self, Connection};
use crate::transport::wire::{self, MESSAGE_LIMIT, Reader};

const PAUSE: Duration = Duration::from_millis(200);
const MOST_UNSENT: usize = 256;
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
    let (up, up_queue) = bounded(MOST_UNSENT);
    let (down_sender, down) = unbounded();
    let (relay_environment, join) = (environment.clone(), Join::new(environment.rank, &job));
    thread::spawn(move || {
        if let Err(error) = relay(&relay_environment, join, up_queue, &down_sender) {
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
                    thread::sleep(PAUSE);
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

/// Passes messages between this process and rank 0's, until the last has come.
fn relay(
    environment: &RankEnvironment,
    join: Join,
    queue: Receiver<Up>,
    down: &Sender<Result<Down, Failure>>,
) -> anyhow::Result<()> {
    let Connection { mut incoming, outgoing, .. } = connect(environment)?;
    outgoing.send(Up::Join(join));
    thread::spawn(move || {
        for message in queue {
            while outgoing.queue.len() > MOST_UNSENT {
                thread::sleep(PAUSE);
            }
            outgoing.send(message);
        }
    });
    loop {
        let message = incoming.receive().map_err(|lost| anyhow::anyhow!("{lost:?}"))?;
        let is_last = matches!(message, Down::End(_));
        let _ = down.send(Ok(message));
        if is_last {
            return Ok(());
        }
    }
}

/// torchrun keeps the store over a restart, so the invitation may at first be an earlier run's.
fn connect(environment: &RankEnvironment) -> anyhow::Result<Connection<Up>> {
    let (store, began) = (environment.store()?, Instant::now());
    let mut why = "it did not start".to_owned();
    while began.elapsed() < JOIN_TIMEOUT {
        if let Some(Ok(invitation)) =
            store.get(INVITATION_KEY)?.map(|it| serde_json::from_slice(&it))
        {
            match relay::connect(&invitation, PATIENCE).map_err(|error| error.to_string()) {
                Ok(connection) => return Ok(connection),
                Err(error) if error != why => {
                    say(&format!("cannot reach rank 0 at {} yet: {error}", invitation.address));
                    why = error;
                }
                Err(_) => {}
            }
        }
        thread::sleep(PAUSE);
    }
    Err(Failure::run(format!("could not join rank 0 within 10 minutes: {why}")).into())
}

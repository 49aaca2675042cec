//! Files from the Hugging Face hub, through the cache that `transformers` also uses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use hf_hub::progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use super::integrity::{self, Transfer};
use crate::config::cache_dir;
use crate::engine::data::OnEvent;
use crate::error::Failure;
use crate::protocol::{Event, Progress};

/// How often a file is tried: once to find a damaged cache entry, then two downloads.
const ATTEMPTS: u32 = 3;

pub struct Hub {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    on_event: OnEvent,
    /// Why only the cache is used, and what to do about it.
    offline: RefCell<Option<String>>,
    /// For each file that may exist but is not in the cache, why it was not downloaded.
    unavailable: RefCell<HashMap<String, String>>,
}

impl Hub {
    pub fn new(id: &str, on_event: OnEvent) -> Result<Self, String> {
        let mut builder = HFClient::builder().retry_max_attempts(2);
        if variable("HF_ENDPOINT").is_none() {
            builder = builder.endpoint("https://huggingface.co");
        }
        let client = builder.build_sync().map_err(|error| {
            format!("cannot set up the hub's client: {}; check HF_ENDPOINT", cause(&error))
        })?;
        let is_true = |value: String| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase());
        let is_on = |name: &&str| variable(name).is_some_and(is_true);
        let switch = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(is_on);
        let (owner, name) = hf_hub::split_id(id);
        Ok(Self {
            id: id.into(),
            repository: client.model(owner, name),
            on_event,
            offline: switch.map(|name| format!("{name} is set; unset it to download")).into(),
            unavailable: RefCell::default(),
        })
    }

    /// Fetches a file. `None` if the model lacks it, or if it is neither downloadable nor cached.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Failure> {
        let offline = self.offline.borrow().clone();
        if let Some(why) = offline {
            return self.cached(name, why);
        }
        let (id, _turn) = (&self.id, self.wait_for_turn());
        let mut attempts = 0;
        while attempts < ATTEMPTS {
            let Some((result, transfer)) = self.request(name) else {
                return self.go_offline(name, "the hub does not answer");
            };
            let path = match result {
                Ok(path) => std::path::absolute(&path).unwrap_or(path),
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                // Another program is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => continue,
                Err(error) => return self.fall_back(name, error),
            };
            if integrity::is_intact(&path, transfer) {
                return Ok(Some(path));
            }
            // The client stores whatever the server sends, even an error page.
            integrity::remove(&path).map_err(|_| self.damaged(&path))?;
            attempts += 1;
            if !transfer.is_new {
                let line = format!("{name} of {id} was damaged in the cache; downloading it again");
                (self.on_event)(Event::Log(line));
            } else if attempts < ATTEMPTS {
                std::thread::sleep(Duration::from_secs(1));
            }
        }
        Err(Failure::run(format!(
            "the hub keeps sending something else for {name} of {id}, probably an error page, \
             which was not kept; try again later, and check HF_ENDPOINT and any proxy"
        )))
    }

    /// After a failed request, the cache may still have the file.
    fn fall_back(&self, name: &str, error: HFError) -> Result<Option<PathBuf>, Failure> {
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                let why = "the hub refuses it: it is gated, private or misspelt; check the id, \
                    accept the model's terms on its page, and set HF_TOKEN to a token that may read it";
                self.cached(name, why.into())
            }
            HFError::Io(error) => {
                let (id, remedy) = (&self.id, "set HF_HOME to another folder");
                let cached =
                    self.cached(name, format!("cannot be stored there ({error}); {remedy}"))?;
                let read_only = [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
                if cached.is_none() && !read_only.contains(&error.kind()) {
                    let problem =
                        format!("cannot store {name} of {id}: {error}; make room, or {remedy}");
                    return Err(Failure::run(problem));
                }
                Ok(cached)
            }
            _ => self.go_offline(name, &format!("the download failed ({})", cause(&error))),
        }
    }

    /// Uses only the cache from now on, so that the remaining files do not each wait for the hub.
    fn go_offline(&self, name: &str, problem: &str) -> Result<Option<PathBuf>, Failure> {
        let why = format!("{problem}; check the network and HF_ENDPOINT, then try again");
        let line = format!("using only the cached files of {}, because {why}", self.id);
        (self.on_event)(Event::Log(line));
        self.offline.replace(Some(why.clone()));
        self.cached(name, why)
    }

    /// Looks a file up in the cache. `why` is the reason that it is not being downloaded.
    fn cached(&self, name: &str, why: String) -> Result<Option<PathBuf>, Failure> {
        match self.repository.download_file().filename(name).local_files_only(true).send() {
            Ok(path) if !integrity::is_intact(&path, Transfer::default()) => {
                Err(self.damaged(&path))
            }
            Ok(path) => Ok(Some(std::path::absolute(&path).unwrap_or(path))),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::LocalEntryNotFound { .. }) => {
                self.unavailable.borrow_mut().insert(name.into(), why);
                Ok(None)
            }
            Err(error) => Err(Failure::run(format!("{}: {}", self.id, cause(&error)))),
        }
    }

    fn damaged(&self, path: &Path) -> Failure {
        Failure::usage(format!(
            "{} is not the file that the hub published; run again where {} can be downloaded and \
             the cache can be written, and it is replaced",
            path.display(),
            self.id
        ))
    }

    /// Downloads a file; `None` if the hub stops answering, since its client would wait for ever.
    fn request(&self, name: &str) -> Option<(Result<PathBuf, HFError>, Transfer)> {
        let mut transfer = Transfer::default();
        let (sender, updates) = unbounded();
        let (repository, file) = (self.repository.clone(), name.to_owned());
        std::thread::spawn(move || {
            let request = repository.download_file().filename(file);
            let result = request.progress(ProgressForwarder(sender.clone())).send();
            let _ = sender.send(DownloadUpdate::End(result));
        });
        // The timeouts come from the same environment variables as in the Python client.
        let timeout = |name, default| {
            let seconds = variable(name).and_then(|it| it.parse::<u32>().ok()).unwrap_or(default);
            Duration::from_secs(seconds.into())
        };
        let (mut limit, mut shown) = (timeout("HF_HUB_ETAG_TIMEOUT", 20), Instant::now());
        loop {
            match updates.recv_timeout(limit).ok()? {
                DownloadUpdate::End(result) => return Some((result, transfer)),
                DownloadUpdate::Size(bytes) => transfer.size = (bytes > 0).then_some(bytes),
                DownloadUpdate::Received(done) => {
                    transfer.is_new = true;
                    if shown.elapsed() > Duration::from_millis(100) && done > 0 {
                        shown = Instant::now();
                        let (label, total) = (format!("downloading {name}"), transfer.size);
                        (self.on_event)(Event::Progress(Progress { label, done, total }));
                    }
                }
            }
            limit = timeout("HF_HUB_DOWNLOAD_TIMEOUT", 300);
        }
    }

    /// Locks this model's downloads. The client's own lock would let each waiter download again.
    fn wait_for_turn(&self) -> std::io::Result<File> {
        let folder = cache_dir().join("hub-locks");
        std::fs::create_dir_all(&folder)?;
        let turn = File::create(folder.join(self.id.replace('/', "--")))?;
        turn.lock().and(Ok(turn))
    }

    /// Why a file is not there, unless it is simply that the model has none.
    pub fn absence(&self, name: &str) -> Option<String> {
        let id = &self.id;
        match self.unavailable.borrow().get(name) {
            Some(why) => Some(format!("{name} of {id} is not in the cache, and {why}")),
            _ if name == "config.json" => Some(format!(
                "{id} is neither a folder here nor a model on the hub with a config.json; \
                 check the spelling"
            )),
            _ => None,
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The root of an error, without URLs or the server's own words: either could hold a token.
fn cause(error: &HFError) -> String {
    match error {
        HFError::Http { context } => format!("HTTP {}", context.status),
        HFError::RateLimited { .. } => "too many requests".into(),
        HFError::MalformedResponse { what, .. } => what.clone(),
        HFError::Url(error) => error.to_string(),
        HFError::Request { source, .. } => {
            let root = std::iter::successors(source.source(), |error| (*error).source()).last();
            root.map_or("no answer".into(), ToString::to_string)
        }
        _ => "an unexpected answer".into(),
    }
}

enum DownloadUpdate {
    /// The file's size in bytes, as the hub announces it.
    Size(u64),
    Received(u64),
    End(Result<PathBuf, HFError>),
}

struct ProgressForwarder(Sender<DownloadUpdate>);

impl ProgressHandler for ProgressForwarder {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let _ = self.0.send(match event {
            DownloadEvent::Start { total_bytes, .. } => DownloadUpdate::Size(*total_bytes),
            // A file that is cached already is reported too, but only as complete.
            DownloadEvent::Progress { files } => match files.last() {
                Some(file) if file.status != FileStatus::Complete => {
                    DownloadUpdate::Received(file.bytes_completed)
                }
                _ => return,
            },
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                DownloadUpdate::Received(*bytes_completed)
            }
            _ => return,
        });
    }
}

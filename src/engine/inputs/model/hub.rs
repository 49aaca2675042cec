//! Files from the Hugging Face hub, through the cache that `transformers` also uses.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::config::cache_dir;
use crate::engine::inputs::OnEvent;
use crate::failure::Failure;
use crate::protocol::{Event, Progress};

pub struct Hub {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    on_event: OnEvent,
    /// Why only the cache is used, and what to do about it.
    offline: RefCell<Option<String>>,
    /// Whether the last file asked for is known not to exist, rather than just not cached.
    certain: Cell<bool>,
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
        let is_on = |name: &&str| {
            variable(name)
                .is_some_and(|it| ["1", "ON", "YES", "TRUE"].contains(&&*it.to_uppercase()))
        };
        let switch = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(is_on);
        let (owner, name) = hf_hub::split_id(id);
        Ok(Self {
            id: id.into(),
            repository: client.model(owner, name),
            on_event,
            offline: switch.map(|name| format!("{name} is set; unset it to download")).into(),
            certain: true.into(),
        })
    }

    /// `None` if the model has no such file, or if the hub is out of reach and the cache has none.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Failure> {
        let offline = self.offline.borrow().is_some();
        let Some(result) = self.request(name, offline) else {
            let why = "the hub does not answer; check the network and HF_ENDPOINT, then try again";
            self.offline.replace(Some(why.into()));
            return self.file(name);
        };
        self.certain.set(!matches!(result, Err(HFError::LocalEntryNotFound { .. })));
        let id = &self.id;
        match result {
            Ok(path) => Ok(Some(std::path::absolute(&path).unwrap_or(path))),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            // Another process is downloading the same file.
            Err(HFError::CacheLockTimeout { .. }) => {
                std::thread::sleep(Duration::from_secs(1));
                self.file(name)
            }
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                let cached = self.repository.download_file().filename(name).local_files_only(true);
                cached.send().map(Some).map_err(|_| {
                    Failure::usage(format!(
                        "{id} is not a folder here, and the hub refuses it: it is gated, private \
                         or misspelt; check the id, accept the model's terms on its page, and set \
                         HF_TOKEN to a token that may read it"
                    ))
                })
            }
            Err(HFError::Io(error)) => Err(Failure::run(format!(
                "cannot store {name} of {id}: {error}; make room, or set HF_HOME to another folder"
            ))),
            Err(error) if offline => Err(Failure::run(format!("{id}: {}", cause(&error)))),
            Err(error) => {
                self.offline.replace(Some(format!(
                    "the download failed ({}); check the network and HF_ENDPOINT, then try again",
                    cause(&error)
                )));
                self.file(name)
            }
        }
    }

    /// `None` if the hub falls silent, which its client would wait out for ever.
    fn request(&self, name: &str, offline: bool) -> Option<Result<PathBuf, HFError>> {
        let request = self.repository.download_file().filename(name);
        if offline {
            return Some(request.local_files_only(true).send());
        }
        let _turn = self.wait_for_turn();
        let (sender, news) = unbounded();
        let (repository, file) = (self.repository.clone(), name.to_owned());
        std::thread::spawn(move || {
            let request = repository.download_file().filename(file);
            let _ = sender.send(News::End(request.progress(Reporter(sender.clone())).send()));
        });
        // The variables are those of the Python client.
        let patience = |name, default| {
            let seconds = variable(name).and_then(|it| it.parse::<u32>().ok()).unwrap_or(default);
            Duration::from_secs(seconds.into())
        };
        let (mut limit, mut shown) = (patience("HF_HUB_ETAG_TIMEOUT", 20), Instant::now());
        loop {
            match news.recv_timeout(limit).ok()? {
                News::End(result) => return Some(result),
                News::Bytes(done, total)
                    if shown.elapsed() > Duration::from_millis(100) && done > 0 =>
                {
                    shown = Instant::now();
                    let (label, total) =
                        (format!("downloading {name}"), (total > 0).then_some(total));
                    (self.on_event)(Event::Progress(Progress { label, done, total }));
                }
                News::Bytes(..) => {}
            }
            limit = patience("HF_HUB_DOWNLOAD_TIMEOUT", 300);
        }
    }

    /// The client has a lock too, but whoever gets that next downloads the same file again.
    fn wait_for_turn(&self) -> std::io::Result<File> {
        let folder = cache_dir().join("hub-locks");
        std::fs::create_dir_all(&folder)?;
        let turn = File::create(folder.join(self.id.replace('/', "--")))?;
        turn.lock().and(Ok(turn))
    }

    /// Why a file is not there, unless it is simply that the model has none.
    pub fn absence(&self, name: &str) -> Option<String> {
        let id = &self.id;
        match &*self.offline.borrow() {
            Some(why) if !self.certain.get() => {
                Some(format!("{name} of {id} is not in the cache, and {why}"))
            }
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

enum News {
    /// Done, and in all.
    Bytes(u64, u64),
    End(Result<PathBuf, HFError>),
}

struct Reporter(Sender<News>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let _ = self.0.send(match event {
            DownloadEvent::Progress { files } => {
                let file = files.last();
                file.map_or(News::Bytes(0, 0), |it| News::Bytes(it.bytes_completed, it.total_bytes))
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                News::Bytes(*bytes_completed, *total_bytes)
            }
            _ => News::Bytes(0, 0),
        });
    }
}

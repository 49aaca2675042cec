//! Files from the Hugging Face hub, through the cache that `transformers` also uses.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::engine::inputs::OnProgress;
use crate::failure::Failure;
use crate::protocol::Progress;

pub struct Hub {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    on_progress: OnProgress,
    /// Why only the cache is used, and what to do about it.
    offline: RefCell<Option<String>>,
    /// Whether the last file asked for is known not to exist, rather than just not cached.
    certain: Cell<bool>,
}

impl Hub {
    pub fn new(id: &str, on_progress: OnProgress) -> Result<Self, String> {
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
            on_progress,
            offline: switch.map(|name| format!("{name} is set; unset it to download")).into(),
            certain: true.into(),
        })
    }

    /// `None` if the model has no such file, or if the hub is out of reach and the cache has none.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Failure> {
        let offline = self.offline.borrow().is_some();
        let label = format!("downloading {name}");
        let request = self.repository.download_file().filename(name).local_files_only(offline);
        let result = request.progress(Reporter { label, sink: self.on_progress.clone() }).send();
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

struct Reporter {
    label: String,
    sink: OnProgress,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => match files.last() {
                Some(file) => (file.bytes_completed, file.total_bytes),
                None => return,
            },
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        (self.sink)(Progress {
            label: self.label.clone(),
            done,
            total: (total > 0).then_some(total),
        });
    }
}

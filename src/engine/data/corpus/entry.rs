//! A folder in the cache of tokens: named after what it is made from, and evicted when unused.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::files::DataFile;
use crate::config::{cache_dir, cache_failure};
use crate::error::{Failure, unreadable};

/// The cache's version. Raise it whenever the same files would give other pieces or tokens.
const VERSION: u32 = 2;
const UNUSED_LIFETIME: Duration = Duration::from_secs(14 * 24 * 3600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry(PathBuf);

impl Entry {
    /// `settings` is all that the content depends on besides the files.
    pub fn new(files: &[DataFile], settings: &str) -> Result<Self, Failure> {
        let mut identity = format!("{VERSION} {settings}");
        for DataFile { path, .. } in files {
            let it = path.metadata().map_err(|error| unreadable(path, error))?;
            // Use ctime because, unlike mtime, it cannot be set back.
            identity += &format!("{path:?} {} {} {}", it.len(), it.ctime(), it.ctime_nsec());
        }
        let root = cache_dir().join("tokens");
        let folder = root.join(format!("{:032x}", xxh3_128(identity.as_bytes())));
        if !folder.exists() {
            evict_unused(&root);
        }
        Ok(Self(folder))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn failure(&self, error: io::Error) -> Failure {
        cache_failure(&self.0, error)
    }

    /// Makes the folder. It is not evicted while the returned file is open.
    pub fn claim(&self) -> Result<File, Failure> {
        let claim = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let in_use = self.open("in-use")?;
            in_use.lock_shared()?;
            in_use.set_modified(SystemTime::now()).and(Ok(in_use))
        };
        claim().map_err(|error| self.failure(error))
    }

    /// Opens a file of this entry for reading and writing, and creates it if it is missing.
    pub fn open(&self, name: &str) -> io::Result<File> {
        File::options().read(true).write(true).create(true).truncate(false).open(self.path(name))
    }

    /// What the entry holds so far, as its writer last stated it.
    pub fn state<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path("state.json")).ok()?).ok()
    }

    pub fn set_state(&self, state: &impl Serialize) -> io::Result<()> {
        let draft = self.path("state.draft");
        fs::write(&draft, serde_json::to_vec(state)?)?;
        fs::rename(draft, self.path("state.json"))
    }
}

/// Removes entries that have long been unused. Errors are ignored, since leftovers only take space.
fn evict_unused(root: &Path) {
    for entry in root.read_dir().into_iter().flatten().flatten() {
        let Ok(in_use) = File::open(entry.path().join("in-use")) else { continue };
        let idle = in_use.metadata().and_then(|it| it.modified()).map(|time| time.elapsed());
        if matches!(idle, Ok(Ok(idle)) if idle > UNUSED_LIFETIME) && in_use.try_lock().is_ok() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

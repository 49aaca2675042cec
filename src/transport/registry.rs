//! This user's live runs: one private folder each, with the supervisor's socket in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::error::Failure;

const ROOT_VARIABLE: &str = "DSTOP_RUNTIME_DIR";
const LONGEST_NAME: usize = 64;
/// `sun_path` holds 108 bytes, the closing zero among them.
const LONGEST_SOCKET_PATH: usize = 107;

/// A run's name, which this process holds until the claim is dropped.
pub struct Claim {
    pub name: String,
    pub private: PathBuf,
    pub socket: PathBuf,
    /// Locked while the run lives; the kernel unlocks it however the run ends.
    _folder: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.private);
    }
}

pub struct Registry {
    root: PathBuf,
}

impl Registry {
    /// Opens the registry. It is not under XDG_RUNTIME_DIR, which is removed at logout, nor TMPDIR,
    /// which schedulers set for each job: a run must be found from any later login.
    pub fn open() -> Result<Self, Failure> {
        let root = match std::env::var_os(ROOT_VARIABLE).filter(|root| !root.is_empty()) {
            Some(root) => std::path::absolute(&root).unwrap_or_else(|_| root.into()),
            None => format!("/tmp/dstop-{}", geteuid().as_raw()).into(),
        };
        Self::at(root)
    }

    fn at(root: PathBuf) -> Result<Self, Failure> {
        let registry = Self { root };
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&registry.root);
        let found = made.and_then(|()| fs::symlink_metadata(&registry.root));
        let found = found.map_err(|error| registry.unusable(error))?;
        if !found.is_dir() || found.uid() != geteuid().as_raw() {
            return Err(registry.unusable("it is not a folder of this user's own"));
        }
        if found.mode() & 0o077 != 0 {
            return Err(registry.unusable("other users can enter it (`chmod 700` it)"));
        }
        Ok(registry)
    }

    /// Claims a name. Returns `None` if a live run has it.
    pub fn claim(&self, name: &str) -> Result<Option<(Claim, UnixListener)>, Failure> {
        let (private, socket) = (self.folder(name), self.folder(name).join("socket"));
        if socket.as_os_str().len() > LONGEST_SOCKET_PATH {
            return Err(Failure::usage(format!(
                "{} is too long for a socket ({LONGEST_SOCKET_PATH} bytes at most); choose a \
                 shorter --name or {ROOT_VARIABLE}",
                socket.display()
            )));
        }
        let claim = || {
            let _turn = self.take_turn()?;
            if is_live(&private) {
                return Ok(None);
            }
            DirBuilder::new().mode(0o700).create(&private)?;
            let folder = File::open(&private)?;
            folder.lock()?;
            let claim = Claim { name: name.into(), private, socket, _folder: folder };
            UnixListener::bind(&claim.socket).map(|listener| Some((claim, listener)))
        };
        claim().map_err(|error: io::Error| self.unusable(error))
    }

    /// Claims a private folder and a socket that are not listed as a run.
    #[cfg(feature = "engine")]
    pub fn claim_unlisted(&self) -> Result<(Claim, UnixListener), Failure> {
        let mut claims = (0..).map(|number| self.claim(&format!(".{number}")));
        claims.find_map(Result::transpose).expect("the numbers do not end")
    }

    /// The live runs' names in alphabetical order. Also removes what killed runs left behind.
    pub fn names(&self) -> Result<Vec<String>, Failure> {
        let _turn = self.take_turn().map_err(|error| self.unusable(error))?;
        let entries = fs::read_dir(&self.root).map_err(|error| self.unusable(error))?;
        let mut names: Vec<_> = entries
            .filter_map(|entry| {
                let name = entry.ok()?.file_name().into_string().ok()?;
                Some(name.strip_suffix(".run")?.to_owned())
            })
            .filter(|name| is_live(&self.folder(name)) && !name.starts_with('.'))
            .collect();
        names.sort();
        Ok(names)
    }

    pub fn connect(&self, name: &str) -> Result<UnixStream, Failure> {
        let connected = parse_name(name)
            .map_err(|_| ErrorKind::NotFound.into())
            .and_then(|name| UnixStream::connect(self.folder(&name).join("socket")));
        match connected {
            Ok(stream) if is_own(&stream) => Ok(stream),
            Ok(_) => Err(Failure::run(format!("`{name}` belongs to another user"))),
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                let others = match self.names()?.as_slice() {
                    [] => "this user has none on this host".into(),
                    names => format!("the live runs are: {}", names.join(", ")),
                };
                Err(Failure::run(format!("no live run is named `{name}`; {others}")))
            }
            Err(error) => Err(Failure::run(format!("cannot reach `{name}`: {error}"))),
        }
    }

    /// A folder that every supervisor can write in, whichever /tmp it sees.
    pub fn temporary_folder(&self) -> Result<tempfile::TempDir, Failure> {
        tempfile::tempdir_in(&self.root).map_err(|error| self.unusable(error))
    }

    /// A run's folder. Its suffix keeps the removal of dead runs away from other files in the root.
    fn folder(&self, name: &str) -> PathBuf {
        self.root.join(format!("{name}.run"))
    }

    fn take_turn(&self) -> io::Result<File> {
        let root = File::open(&self.root)?;
        root.lock()?;
        Ok(root)
    }

    fn unusable(&self, why: impl std::fmt::Display) -> Failure {
        Failure::run(format!(
            "cannot keep sockets in {}: {why}; {ROOT_VARIABLE} can name another private folder",
            self.root.display()
        ))
    }
}

/// Whether the folder's run is alive. Removes the folder if it is not.
fn is_live(private: &Path) -> bool {
    let Ok(folder) = File::open(private) else { return false };
    let live = folder.try_lock().is_err();
    if !live {
        let _ = fs::remove_dir_all(private);
    }
    live
}

/// Whether the other end runs as this user.
#[cfg(target_os = "linux")]
pub fn is_own(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream).is_ok_and(|peer| peer.uid == geteuid())
}

/// On other systems the folder's mode is the only guard.
#[cfg(not(target_os = "linux"))]
pub fn is_own(_stream: &UnixStream) -> bool {
    true
}

#[cfg(target_os = "linux")]
pub fn peer_pid(stream: &UnixStream) -> Option<u32> {
    let peer = rustix::net::sockopt::socket_peercred(stream).ok()?;
    peer.pid.as_raw_pid().try_into().ok()
}

#[cfg(not(target_os = "linux"))]
pub fn peer_pid(_stream: &UnixStream) -> Option<u32> {
    None
}

fn allowed(character: char) -> bool {
    character.is_alphanumeric() || "._-+=@,".contains(character)
}

pub fn parse_name(name: &str) -> Result<String, String> {
    let starts_well = !name.is_empty() && !name.starts_with(['.', '-']);
    if starts_well && name.len() <= LONGEST_NAME && name.chars().all(allowed) {
        return Ok(name.into());
    }
    Err(format!(
        "a name has at most {LONGEST_NAME} letters, digits and `._-+=@,`, and starts with \
         neither `.` nor `-`"
    ))
}

/// A valid name that resembles the text, with room left for a number.
pub fn name_like(text: &str) -> String {
    let name: String = text.chars().map(|c| if allowed(c) { c } else { '-' }).collect();
    let name = name.trim_start_matches(['.', '-']);
    if name.is_empty() { "run".into() } else { name[..name.floor_char_boundary(40)].into() }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_name_is_held_until_dropped_and_a_dead_runs_is_free() {
        let temp = tempfile::tempdir().unwrap();
        let registry = Registry::at(temp.path().join("r")).unwrap();
        fs::create_dir_all(registry.folder("dead").join("junk")).unwrap();
        fs::create_dir(registry.root.join("unrelated")).unwrap();
        let claim = registry.claim("a").unwrap().unwrap();
        assert!(registry.claim("a").unwrap().is_none());
        assert_eq!(registry.names().unwrap(), ["a"]);
        assert!(!registry.folder("dead").exists() && registry.root.join("unrelated").exists());
        assert!(registry.connect("b").unwrap_err().message.ends_with("the live runs are: a"));
        drop(claim);
        assert!(registry.claim("a").unwrap().is_some());
    }

    #[test]
    fn an_open_folder_a_link_and_a_long_path_are_refused() {
        let temp = tempfile::tempdir().unwrap();
        let (open, link) = (temp.path().join("open"), temp.path().join("link"));
        let long = Registry::at(temp.path().join("x".repeat(100))).unwrap();
        assert!(long.claim("a").err().unwrap().message.contains("too long for a socket"));
        std::os::unix::fs::symlink(&long.root, &link).unwrap();
        assert!(Registry::at(link).err().unwrap().message.contains("not a folder"));
        fs::create_dir(&open).unwrap();
        fs::set_permissions(&open, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(Registry::at(open).err().unwrap().message.contains("chmod 700"));
    }

    #[test]
    fn any_text_gives_a_valid_name() {
        for text in ["", "..", "-a b/c", "\x1b[2J", &"注".repeat(50)] {
            assert!(parse_name(text).is_err(), "{text:?}");
            assert!(parse_name(&name_like(text)).is_ok(), "{text:?}");
        }
    }
}

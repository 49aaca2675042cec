//! Downloads and the cache, tested against a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use sha1::{Digest as _, Sha1};
use sha2::{Digest as _, Sha256};

use crate::support::{Output, Sandbox, finish};

const TOKEN: &str = "hf_madeUpForThisTest";
const PAGE: &str = "<html>Try again later</html>";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Hub {
    sandbox: Sandbox,
    endpoint: String,
    traffic: Arc<Mutex<Traffic>>,
}

#[derive(Default)]
struct Traffic {
    downloads: Vec<String>,
    /// The next downloads of a file end in this status and a page, or with "200 OK" in wrong bytes.
    faults: Vec<(&'static str, &'static str)>,
}

impl Hub {
    /// Serves the sandbox's `served/NAME` as `org/NAME`; `org/gated` only with the token.
    fn start() -> Self {
        let sandbox = Sandbox::tiny();
        sandbox.train(&["--steps=1", "--export=model"]);
        fs::create_dir(sandbox.path("served")).unwrap();
        for name in ["served/open", "served/gated"] {
            std::os::unix::fs::symlink(sandbox.path("model"), sandbox.path(name)).unwrap();
        }
        sandbox.write("served/bert/config.json", r#"{"model_type": "bert"}"#);
        sandbox.write("served/pickled/config.json", sandbox.read("model/config.json"));
        sandbox
            .write("hub.toml", "data = { path = 'corpus.txt', tokenizer = 'bytes', seq_len = 8 }");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (root, traffic) = (sandbox.path("served"), Arc::default());
        let log = Arc::clone(&traffic);
        thread::spawn(move || listener.incoming().flatten().for_each(|it| answer(it, &root, &log)));
        Self { sandbox, endpoint, traffic }
    }

    fn cached(&self, model: &str, file: &str) -> PathBuf {
        self.sandbox.path(&format!("hf/hub/models--org--{model}/snapshots/{COMMIT}/{file}"))
    }

    fn train(&self, model: &str, variables: &[(&str, &str)]) -> Output {
        let source = format!("--set=model.source=org/{model}");
        let mut command = self.sandbox.command(&["hub.toml", &source, "--steps=1"]);
        let inherited = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        for name in inherited.filter(|name| name.contains("HF_") || name.contains("HUGGING")) {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.sandbox.path("hf"));
        command.env("NO_PROXY", "127.0.0.1").env_remove("TRANSFORMERS_OFFLINE");
        command.envs(variables.iter().copied());
        finish(command)
    }
}

fn answer(mut stream: TcpStream, root: &Path, traffic: &Mutex<Traffic>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = request.iter().take(1).flat_map(|line| line.split([' ', '/'])).collect();
    let [method, "", "org", model, "resolve", "main", file, ..] = words[..] else { return };
    let allowed = model != "gated" || request.iter().any(|line| line.ends_with(TOKEN));
    let (mut status, mut body) = match fs::read(root.join(model).join(file)) {
        _ if !allowed => ("401 Unauthorized", Vec::new()),
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found", Vec::new()),
    };
    let hash = match file.ends_with(".safetensors") {
        true => Sha256::digest(&body).to_vec(),
        false => Sha1::new_with_prefix(format!("blob {}\0", body.len()))
            .chain_update(&body)
            .finalize()
            .to_vec(),
    };
    let tag: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    if method == "GET" {
        let mut traffic = traffic.lock().unwrap();
        traffic.downloads.push(format!("{model}/{file}"));
        match traffic.faults.pop_if(|(name, _)| *name == file) {
            Some((_, "200 OK")) => *body.last_mut().unwrap() ^= 1,
            Some((_, fault)) => (status, body) = (fault, PAGE.into()),
            None => {}
        }
    }
    let _ = write!(
        stream,
        "HTTP/1.1 {status}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {COMMIT}\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if method == "GET" {
        let _ = stream.write_all(&body);
    }
}

fn files_below(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_below(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache_and_then_works_offline() {
    let (hub, offline) = (Hub::start(), [("HF_HUB_OFFLINE", "1")]);
    assert!(
        hub.train("open", &offline)
            .fails(2)
            .contains("not in the cache, and HF_HUB_OFFLINE is set")
    );
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| hub.train("open", &[]).ok());
        }
    });
    assert_eq!(
        hub.traffic.lock().unwrap().downloads,
        ["open/config.json", "open/model.safetensors"]
    );
    assert_eq!(hub.sandbox.read("hf/hub/models--org--open/refs/main"), COMMIT);
    assert!(hub.cached("open", "model.safetensors").is_file());
    hub.train("open", &offline).ok();

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let unreachable = [("HF_ENDPOINT", endpoint.as_str()), ("HF_HUB_ETAG_TIMEOUT", "1")];
    hub.train("open", &unreachable).ok();
    assert!(hub.train("other", &unreachable).fails(2).contains("the hub does not answer"));
}

#[test]
fn gated_missing_and_unsupported_models_get_plain_messages() {
    let hub = Hub::start();
    for (model, words) in [
        ("gated", "set HF_TOKEN"),
        ("absent", "check the spelling"),
        ("bert", "\"bert\" is not supported; choose from gpt2, llama"),
        ("pickled", "org/pickled has no model.safetensors"),
    ] {
        let message = hub.train(model, &[]).fails(2);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_token_opens_a_gated_model_and_is_stored_nowhere() {
    let hub = Hub::start();
    let output = hub.train("gated", &[("HF_TOKEN", TOKEN)]);
    assert!(!format!("{output:?}").contains(TOKEN));
    output.ok();
    let files = files_below(hub.sandbox.dir().into());
    assert!(files.iter().any(|file| file.ends_with("recording.jsonl")));
    for file in files {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(TOKEN), "{file:?}");
    }
}

#[test]
fn a_wrong_download_is_not_kept_and_is_tried_again() {
    let hub = Hub::start();
    for fault in [
        ("config.json", "503 Service Unavailable"),
        ("config.json", "429 Too Many Requests"),
        ("model.safetensors", "200 OK"),
    ] {
        hub.traffic.lock().unwrap().faults = vec![fault; 100];
        assert!(hub.train("open", &[]).fails(1).contains("try again later"));
        assert!(!hub.cached("open", fault.0).is_symlink());
        let blobs = files_below(hub.sandbox.path("hf/hub/models--org--open/blobs"));
        assert_eq!(blobs.len(), usize::from(fault.0 != "config.json"), "{blobs:?}");
    }
    hub.traffic.lock().unwrap().faults.truncate(1);
    hub.train("open", &[]).ok();
    let weights = fs::read(hub.sandbox.path("model/model.safetensors")).unwrap();
    assert!(fs::read(hub.cached("open", "model.safetensors")).unwrap() == weights);
}

#[test]
fn an_error_page_in_the_cache_is_replaced() {
    let hub = Hub::start();
    hub.train("open", &[]).ok();
    let config = hub.cached("open", "config.json");
    fs::write(&config, PAGE).unwrap();
    let offline = hub.train("open", &[("HF_HUB_OFFLINE", "1")]).fails(2);
    assert!(offline.contains("is not the file that the hub published"), "{offline}");
    hub.train("open", &[]).ok();
    assert_eq!(fs::read_to_string(config).unwrap(), hub.sandbox.read("model/config.json"));
}

#[test]
fn a_complete_cache_works_without_the_token_and_when_it_cannot_be_written() {
    let hub = Hub::start();
    // With shards, the cache rightly lacks model.safetensors, which is asked for first.
    let model = |name: &str| hub.sandbox.path("model").join(name);
    fs::rename(model("model.safetensors"), model("1.safetensors")).unwrap();
    fs::write(model("model.safetensors.index.json"), r#"{"weight_map": {"a": "1.safetensors"}}"#)
        .unwrap();
    hub.train("gated", &[("HF_TOKEN", TOKEN)]).ok();
    let repository = hub.sandbox.path("hf/hub/models--org--gated");
    fs::remove_dir_all(repository.join(".no_exist")).unwrap();
    hub.train("gated", &[]).ok();

    // Permissions do not bind root, so a file stands where a download needs a folder.
    fs::remove_dir_all(hub.sandbox.path("hf/hub/.locks")).unwrap();
    hub.sandbox.write("hf/hub/.locks", "");
    fs::write(model("config.json"), hub.sandbox.read("model/config.json") + "\n").unwrap();
    hub.train("gated", &[("HF_TOKEN", TOKEN)]).ok();
}

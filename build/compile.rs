//! Compiles C++ against libtorch, and caches each object under a hash of its inputs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use xxhash_rust::xxh3::xxh3_64;

use crate::libtorch::Libtorch;
use crate::{Result, SHIM, failed_at, run};

/// The most compilers to run at once, since each takes up to 2 GB.
const MOST_JOBS: usize = 4;

pub fn find_compiler() -> Result<OsString> {
    let program = env::var_os("CXX").unwrap_or("c++".into());
    run(
        Command::new(&program).arg("--version"),
        "dstop needs a C++ compiler: install g++ (Debian and Ubuntu: apt install g++), \
         or build with --no-default-features to leave out the training engine.",
    )?;
    Ok(program)
}

pub fn files_ending(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.filter(|p| p.extension().is_some_and(|e| e == extension)).collect();
    files.sort();
    files
}

pub struct Compiler<'a> {
    program: OsString,
    libtorch: &'a Libtorch,
    store: PathBuf,
}

impl<'a> Compiler<'a> {
    pub fn new(program: OsString, libtorch: &'a Libtorch, cache: &Path) -> Result<Self> {
        let store = cache.join("objects");
        fs::create_dir_all(&store).map_err(failed_at(&store))?;
        Ok(Self { program, libtorch, store })
    }

    pub fn objects(&self, sources: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let jobs = env::var("NUM_JOBS").ok().and_then(|n| n.parse().ok()).unwrap_or(1);
        let queue = Mutex::new(sources.iter());
        let next = || queue.lock().ok()?.next();
        thread::scope(|scope| {
            for _ in 0..MOST_JOBS.min(jobs) {
                // Errors are ignored here, since the serial pass below repeats and reports them.
                scope.spawn(|| {
                    std::iter::from_fn(next).try_for_each(|s| self.object(s, &[]).map(drop))
                });
            }
        });
        sources.iter().map(|source| self.object(source, &[])).collect()
    }

    fn object(&self, source: &Path, extra_flags: &[String]) -> Result<PathBuf> {
        let include = self.libtorch.root.join("include");
        let ours = source.starts_with(SHIM);
        // torch-sys only forwards calls, so optimising it harder buys nothing but minutes.
        let mut flags = vec![if ours { "-O2" } else { "-O1" }.to_owned()];
        flags.extend(
            ["-std=c++17", "-fPIC", "-DNDEBUG", "-DGLOG_USE_GLOG_EXPORT"].map(String::from),
        );
        flags.push(format!("-isystem{}", include.display()));
        flags.push(format!("-isystem{}", include.join("torch/csrc/api/include").display()));
        flags.extend_from_slice(extra_flags);
        let mut inputs = vec![source.to_owned()];
        if ours {
            flags.extend(["-Wall".to_owned(), format!("-I{SHIM}")]);
            inputs.extend(files_ending(Path::new(SHIM), "h"));
        }
        let mut key = format!("{:?} {flags:?}", self.program).into_bytes();
        for input in &inputs {
            key.extend(fs::read(input).map_err(failed_at(input))?);
        }
        let stem = source.file_stem().unwrap_or_default().display();
        self.stored(&format!("{stem}-{:016x}.o", xxh3_64(&key)), |command| {
            command.args(&flags).arg("-c").arg(source);
        })
    }

    fn stored(&self, name: &str, arguments: impl FnOnce(&mut Command)) -> Result<PathBuf> {
        let path = self.store.join(name);
        if !path.exists() {
            let partial = path.with_added_extension("partial");
            let mut command = Command::new(&self.program);
            arguments(&mut command);
            run(
                command.arg("-o").arg(&partial),
                &format!(
                    "The C++ compiler failed on {name}: dstop needs g++ 9 or later and 4 GB of memory."
                ),
            )?;
            fs::rename(&partial, &path).map_err(failed_at(&path))?;
        }
        Ok(path)
    }

    /// Links a shared library whose soname is its full path, with an rpath to libtorch.
    pub fn shared_library(
        &self,
        stem: &str,
        objects: &[PathBuf],
        libraries: &[&str],
    ) -> Result<PathBuf> {
        let file = format!("lib{stem}-{:016x}.so", xxh3_64(format!("{objects:?}").as_bytes()));
        let lib_dir = self.libtorch.lib_dir();
        self.stored(&file, |command| {
            command
                .args(["-shared", "-s", "-Wl,-Bsymbolic-functions"])
                .args(objects)
                .arg("-L")
                .arg(&lib_dir);
            command.args(libraries.iter().map(|library| format!("-l{library}")));
            command.arg(format!("-Wl,-rpath,{}", lib_dir.display()));
            command.arg(format!("-Wl,-soname,{}", self.store.join(&file).display()));
        })
    }

    /// Writes the plug-in that the binary embeds; an empty one where libtorch has no CUDA.
    pub fn cuda_plugin(&self, source: &Path, destination: &Path) -> Result<()> {
        let includes = &self.libtorch.cuda_include_dirs;
        if includes.is_empty() {
            return fs::write(destination, []).map_err(failed_at(destination));
        }
        let mut flags: Vec<_> =
            includes.iter().map(|dir| format!("-isystem{}", dir.display())).collect();
        flags.push(format!("-idirafter{SHIM}/cuda/stand_ins"));
        let object = self.object(source, &flags)?;
        let library = self.shared_library(
            "cuda_plugin",
            &[object],
            &["torch_cuda", "c10_cuda", "torch_cpu", "c10"],
        )?;
        fs::copy(library, destination).map_err(failed_at(destination))?;
        Ok(())
    }
}

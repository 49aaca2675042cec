//! Finds libtorch, or installs the PyPI wheel that holds it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::{Result, failed_at, run};

const VERSION: &str = "2.11.0";
/// libtorch_cpu links these two wheels even where no GPU exists.
const CPU_LIBRARIES: [&str; 2] = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-cupti==13.0.85"];
/// Headers for the CUDA plug-in, which is compiled on every machine so that it keeps building.
/// Each entry is a wheel and one of its files under `nvidia/`.
const CUDA_HEADERS: [(&str, &str); 4] = [
    (CPU_LIBRARIES[0], "cu13/include/cuda_runtime.h"),
    ("nvidia-cuda-crt==13.0.88", "cu13/include/crt"),
    ("nvidia-cuda-cccl==13.0.85", "cu13/include/cccl"),
    ("nvidia-nccl-cu13==2.28.9", "nccl/include/nccl.h"),
];

pub struct Libtorch {
    pub root: PathBuf,
    /// The folders of CUDA's headers; empty if this libtorch has no CUDA.
    pub cuda_include_dirs: Vec<PathBuf>,
}

impl Libtorch {
    pub fn find_or_install(cache: &Path) -> Result<Self> {
        if let Some(root) = env::var_os("LIBTORCH").filter(|root| !root.is_empty()) {
            return Self::checked(root.into(), cache);
        }
        let has_driver =
            ["/proc/driver/nvidia/version", "/dev/dxg"].iter().any(|p| Path::new(p).exists());
        // DSTOP_CUDA overrides the detection, since an image is often built where there is no GPU.
        let for_gpu = env::var("DSTOP_CUDA").map_or(has_driver, |choice| choice != "0");
        let dir = cache.join(format!("torch-{VERSION}{}", if for_gpu { "-cuda" } else { "" }));
        if !dir.exists() {
            let torch = format!("torch=={VERSION}");
            let headers = CUDA_HEADERS.map(|(wheel, _)| wheel);
            install(&dir, &[&[torch.as_str()][..], &CPU_LIBRARIES, &headers].concat(), for_gpu)?;
        }
        Self::checked(dir.join("torch"), cache)
    }

    fn checked(root: PathBuf, cache: &Path) -> Result<Self> {
        let header = |name| fs::read_to_string(root.join("include").join(name)).unwrap_or_default();
        let versions = header("torch/headeronly/version.h")
            + &header("torch/csrc/api/include/torch/version.h");
        if !versions.contains(&format!("\"{VERSION}")) {
            return Err(format!(
                "{} does not hold libtorch {VERSION}: point LIBTORCH at that version, or unset it \
                 and dstop downloads it.",
                root.display()
            ));
        }
        let root = root.canonicalize().map_err(failed_at(&root))?;
        Ok(Self { cuda_include_dirs: cuda_include_dirs(&root, cache)?, root })
    }

    pub fn lib_dir(&self) -> PathBuf {
        self.root.join("lib")
    }
}

/// A torch that the user installed with pip lacks some of CUDA's headers, so those are fetched.
fn cuda_include_dirs(root: &Path, cache: &Path) -> Result<Vec<PathBuf>> {
    let wanted = env::var("DSTOP_CUDA").ok().map(|choice| choice != "0");
    let library = fs::read(root.join("lib/libc10_cuda.so")).unwrap_or_default();
    let runtime = b"libcudart.so.13";
    if !library.windows(runtime.len()).any(|bytes| bytes == runtime) {
        if !wanted.unwrap_or(!library.is_empty()) {
            return Ok(Vec::new());
        }
        return Err(format!(
            "{} is not built for CUDA 13, which dstop needs for GPUs: unset LIBTORCH and dstop \
             downloads one that is, or set DSTOP_CUDA=0 to build for the CPU alone.",
            root.display()
        ));
    }
    let mut folders = vec![root.with_file_name("nvidia")];
    for (wheel, file) in CUDA_HEADERS {
        if !folders[0].join(file).exists() {
            let dir = cache.join(wheel.replace("==", "-"));
            if !dir.exists() {
                install(&dir, &[wheel], false)?;
            }
            folders.push(dir.join("nvidia"));
        }
    }
    let includes = ["cu13/include", "cu13/include/cccl", "nccl/include"];
    Ok(folders.iter().flat_map(|folder| includes.map(|dir| folder.join(dir))).collect())
}

fn install(dir: &Path, wheels: &[&str], with_dependencies: bool) -> Result<()> {
    run(
        Command::new("python3").args(["-m", "pip", "--version"]),
        "dstop downloads libtorch with pip: install Python 3.10 or later with pip \
         (Debian and Ubuntu: apt install python3-pip).",
    )?;
    // Rename the folder only when whole, so that an interrupted download is never used.
    let partial = dir.with_added_extension("partial");
    let _ = fs::remove_dir_all(&partial);
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--target"]).arg(&partial);
    if !with_dependencies {
        pip.arg("--no-deps");
    }
    pip.args(wheels);
    run(
        &mut pip,
        &format!(
            "pip could not download {}: it needs Python 3.10 or later, the network and 2 GB of \
             disk. To use a torch {VERSION} that you have, set LIBTORCH to its folder.",
            wheels[0]
        ),
    )?;
    fs::rename(&partial, dir).map_err(failed_at(dir))
}

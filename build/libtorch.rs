//! Finds libtorch, or installs the PyPI wheel that holds it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::{Result, failed_at, run};

const VERSION: &str = "2.11.0";
/// libtorch_cpu links these two even where no GPU exists.
const CPU_LIBRARIES: [&str; 2] = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-cupti==13.0.85"];
/// Headers for the CUDA plug-in, which is compiled on every machine so that it cannot rot.
const CUDA_HEADERS: [&str; 3] =
    ["nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85", "nvidia-nccl-cu13==2.28.9"];

pub struct Libtorch {
    pub root: PathBuf,
}

impl Libtorch {
    pub fn find_or_install(cache: &Path) -> Result<Self> {
        if let Some(root) = env::var_os("LIBTORCH").filter(|root| !root.is_empty()) {
            return Self::checked(root.into());
        }
        let has_driver =
            ["/proc/driver/nvidia/version", "/dev/dxg"].iter().any(|p| Path::new(p).exists());
        // An image is often built where there is no GPU.
        let for_gpu = env::var("DSTOP_CUDA").map_or(has_driver, |choice| choice != "0");
        let dir = cache.join(format!("torch-{VERSION}{}", if for_gpu { "-cuda" } else { "" }));
        if !dir.exists() {
            install(&dir, for_gpu)?;
        }
        Self::checked(dir.join("torch"))
    }

    fn checked(root: PathBuf) -> Result<Self> {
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
        Ok(Self { root: root.canonicalize().map_err(failed_at(&root))? })
    }

    pub fn lib_dir(&self) -> PathBuf {
        self.root.join("lib")
    }

    /// Where the wheel's CUDA headers are, if this libtorch was built with CUDA.
    pub fn cuda_include_dirs(&self) -> Option<[PathBuf; 3]> {
        let nvidia = self.root.parent()?.join("nvidia");
        let dirs = ["cu13/include", "cu13/include/cccl", "nccl/include"].map(|d| nvidia.join(d));
        let whole = dirs.iter().all(|dir| dir.is_dir()) && dirs[0].join("crt").is_dir();
        (whole && self.lib_dir().join("libtorch_cuda.so").exists()).then_some(dirs)
    }
}

fn install(dir: &Path, with_gpu_libraries: bool) -> Result<()> {
    run(
        Command::new("python3").args(["-m", "pip", "--version"]),
        "dstop downloads libtorch with pip: install Python 3.10 or later with pip \
         (Debian and Ubuntu: apt install python3-pip).",
    )?;
    // Renamed when whole, so that an interrupted download is never taken for libtorch.
    let partial = dir.with_added_extension("partial");
    let _ = fs::remove_dir_all(&partial);
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--target"]).arg(&partial);
    if !with_gpu_libraries {
        pip.arg("--no-deps");
    }
    pip.arg(format!("torch=={VERSION}")).args(CPU_LIBRARIES).args(CUDA_HEADERS);
    run(
        &mut pip,
        &format!(
            "pip could not download torch {VERSION}: it needs Python 3.10 or later, the network \
             and 2 GB of disk, or set LIBTORCH to a copy of that version."
        ),
    )?;
    fs::rename(&partial, dir).map_err(failed_at(dir))
}

//! A run's first weights: read from the model's files, or drawn from the seed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::tensor_file::{self, Stored};
use crate::config::ExportDtype;
use crate::engine::data::ADAPTER_PREFIX;
use crate::engine::ffi::tensors::with_floats;
use crate::engine::nn::{Init, Parameter, Role, Tree};
use crate::engine::parallel::Weight;
use crate::error::{Failure, bad_input};

/// Where the weights under an adapter are, for a later export.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BaseWeights {
    pub(super) files: Vec<PathBuf>,
    /// Each parameter's name, and its name in the files.
    names: Vec<(String, String)>,
    fingerprint: String,
}

pub struct Pretrained {
    tensors: BTreeMap<String, Stored>,
    /// Each parameter's name, and its name in the files, in the model's order.
    names: Vec<(String, String)>,
    by_parameter: HashMap<String, String>,
}

impl Pretrained {
    /// Finds every parameter but an adapter's, or says which is missing or of the wrong shape.
    pub fn open(files: &[PathBuf], tree: &Tree) -> Result<Self, Failure> {
        // Files saved from the base model lack the name's first part, such as `transformer.`.
        let spellings =
            |name: &str| vec![name.into(), name.split_once('.').map_or("", |it| it.1).into()];
        let remedy = "make [model.config] agree with the weights, or set model.init = \"random\"";
        Self::find(
            files,
            tree.parameters.iter().filter(|it| it.role != Role::Adapter),
            spellings,
            remedy,
        )
    }

    pub fn open_adapter(file: &PathBuf, tree: &Tree) -> Result<Self, Failure> {
        let factors = tree.parameters.iter().filter(|it| it.role == Role::Adapter);
        let remedy = "set model.source to the model that the adapter was made for";
        Self::find(
            std::slice::from_ref(file),
            factors,
            |name| vec![format!("{ADAPTER_PREFIX}{name}")],
            remedy,
        )
    }

    fn find<'a>(
        files: &[PathBuf],
        parameters: impl Iterator<Item = &'a Parameter>,
        spellings: fn(&str) -> Vec<String>,
        remedy: &str,
    ) -> Result<Self, Failure> {
        let tensors = tensor_file::index(files)?;
        let name = |parameter: &Parameter| {
            let found =
                |name: &String| spellings(name).into_iter().find(|it| tensors.contains_key(it));
            let names: Vec<_> = parameter.names.iter().filter_map(found).collect();
            let Some(first) = names.first() else { return Err(missing(files, parameter, remedy)) };
            for name in &names {
                check_shape(&tensors[name], name, parameter, remedy)?;
                check_tie(&tensors, first, name)?;
            }
            Ok((parameter.name().into(), first.clone()))
        };
        Ok(Self::new(parameters.map(name).collect::<Result<_, _>>()?, tensors))
    }

    fn new(names: Vec<(String, String)>, tensors: BTreeMap<String, Stored>) -> Self {
        Self { by_parameter: names.iter().cloned().collect(), names, tensors }
    }

    pub fn as_base(&self, files: &[PathBuf], fingerprint: &str) -> BaseWeights {
        BaseWeights {
            files: files.into(),
            names: self.names.clone(),
            fingerprint: fingerprint.into(),
        }
    }

    /// Opens an adapter's base again, if it is still what it was.
    pub(super) fn reopen(base: &BaseWeights) -> Result<Self, Failure> {
        let found = Self::new(base.names.clone(), tensor_file::index(&base.files)?);
        let is_whole = found.names.iter().all(|(_, stored)| found.tensors.contains_key(stored));
        if !is_whole || found.fingerprint()? != base.fingerprint {
            let file = base.files.first().cloned().unwrap_or_default();
            return Err(bad_input(
                &file,
                "no longer holds the weights that the run began with; put them back",
            ));
        }
        Ok(found)
    }

    /// Each parameter's name and its stored tensor.
    pub(super) fn parameters(&self) -> impl Iterator<Item = (&str, &Stored)> + Clone {
        self.names.iter().map(|(name, stored)| (name.as_str(), &self.tensors[stored]))
    }

    pub fn fill(&self, parameter: &Parameter, weight: &Weight) -> Result<(), Failure> {
        self.tensors[&self.by_parameter[parameter.name()]]
            .read(weight.owned.clone(), &weight.master)
    }

    /// The type of the largest tensor, or the nearest that an export can have.
    pub fn dtype(&self) -> ExportDtype {
        match self.parameters().max_by_key(|it| it.1.elements()).and_then(|it| it.1.kind().ok()) {
            Some(Kind::Half) => ExportDtype::Fp16,
            Some(Kind::Float | Kind::Double) | None => ExportDtype::Fp32,
            Some(_) => ExportDtype::Bf16,
        }
    }

    /// A hash of both ends of every parameter. It is quick, does not depend on how the files are
    /// sharded or named, and changes with any fine-tuning.
    pub fn fingerprint(&self) -> Result<String, Failure> {
        const EACH_END: u64 = 256;
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for (_, stored) in self.parameters() {
            let (all, count) = (stored.elements(), stored.elements().min(EACH_END));
            for range in [0..count, all - count..all] {
                let values = stored.values(range)?;
                with_floats(&values, |all| {
                    all.iter().for_each(|it| hash.update(&it.to_le_bytes()))
                });
            }
        }
        Ok(format!("{:016x}", hash.digest()))
    }

    /// Tensors in the files that look like weights and that the model has no place for.
    pub fn unused(&self, tree: &Tree) -> Vec<&str> {
        let is_buffer = |name: &str| {
            ["attn.bias", "masked_bias", "inv_freq"].iter().any(|end| name.ends_with(end))
        };
        let aliases = tree.parameters.iter().flat_map(|parameter| &parameter.names[1..]);
        let used: HashSet<_> = self.by_parameter.values().chain(aliases).collect();
        let unused = self.tensors.keys().filter(|name| !used.contains(name) && !is_buffer(name));
        unused.map(String::as_str).collect()
    }
}

fn missing(files: &[PathBuf], parameter: &Parameter, remedy: &str) -> Failure {
    let folder = files.first().and_then(|file| file.parent()).unwrap_or("".as_ref());
    bad_input(folder, format!("the weights lack `{}`; {remedy}", parameter.name()))
}

fn check_shape(
    stored: &Stored,
    name: &str,
    parameter: &Parameter,
    remedy: &str,
) -> Result<(), Failure> {
    let (found, wanted) = (&stored.shape, &parameter.shape);
    if found != wanted {
        let problem = format!("`{name}` is {found:?} where the config asks for {wanted:?}");
        return Err(bad_input(&stored.path, format!("{problem}; {remedy}")));
    }
    stored.kind().map(drop)
}

/// Checks that two stored copies of a tied weight are equal. Untied weights differ nearly
/// everywhere, so comparing their first elements is enough.
fn check_tie(tensors: &BTreeMap<String, Stored>, first: &str, other: &str) -> Result<(), Failure> {
    let start = |name: &str| tensors[name].values(0..tensors[name].elements().min(1 << 14));
    if first == other || start(first)?.allclose(&start(other)?, 0.0, 0.0, true) {
        return Ok(());
    }
    let remedy = "set tie_word_embeddings = false in [model.config]";
    let problem =
        format!("`{other}` differs from `{first}`, though the config ties them; {remedy}");
    Err(bad_input(&tensors[other].path, problem))
}

/// Draws the whole parameter on the CPU and keeps this rank's piece, so every layout starts alike.
pub fn fill_at_random(parameter: &Parameter, seed: u64, weight: &Weight) {
    tch::manual_seed(xxhash_rust::xxh3::xxh3_64_with_seed(parameter.name().as_bytes(), seed) as i64);
    let mut whole = Tensor::empty([parameter.elements() as i64], (Kind::Float, Device::Cpu));
    let whole = match parameter.init {
        Init::Constant(value) => whole.fill_(value),
        Init::Normal(std) => whole.normal_(0.0, std),
        Init::Uniform(bound) => whole.uniform_(-bound, bound),
    };
    let owned = whole.narrow(0, weight.owned.start as i64, weight.master.numel() as i64);
    weight.master.shallow_clone().copy_(&owned);
}

//! A run's first weights: read from the model's files, or drawn from the seed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tch::{Device, Kind, Tensor};

use super::tensor_file::{self, Stored};
use crate::engine::ffi::tensors::with_floats;
use crate::engine::nn::{Init, Parameter, Tree};
use crate::engine::parallel::Weight;
use crate::error::{Failure, bad_input};

pub struct Pretrained {
    tensors: BTreeMap<String, Stored>,
    /// For each parameter, its name in the files.
    names: Vec<String>,
}

impl Pretrained {
    /// Finds every parameter, or says which is missing or of the wrong shape.
    pub fn open(files: &[PathBuf], tree: &Tree) -> Result<Self, Failure> {
        let tensors = tensor_file::index(files)?;
        let name = |parameter: &Parameter| {
            // Files saved from the base model lack the name's first part, such as `transformer.`.
            let spellings = |name: &'_ String| {
                [name.clone(), name.split_once('.').map_or("", |rest| rest.1).into()]
            };
            let found =
                |name| spellings(name).into_iter().find(|spelling| tensors.contains_key(spelling));
            let names: Vec<_> = parameter.names.iter().filter_map(found).collect();
            let Some(first) = names.first() else { return Err(missing(files, parameter)) };
            for name in &names {
                check_shape(&tensors[name], name, parameter)?;
                check_tie(&tensors, first, name)?;
            }
            Ok(first.clone())
        };
        Ok(Self { names: tree.parameters.iter().map(name).collect::<Result<_, _>>()?, tensors })
    }

    pub fn fill(&self, parameter: usize, weight: &Weight) -> Result<(), Failure> {
        self.tensors[&self.names[parameter]].read(weight.owned.clone(), &weight.master)
    }

    /// A hash of both ends of every parameter. It is quick, does not depend on how the files are
    /// sharded or named, and changes with any fine-tuning.
    pub fn fingerprint(&self) -> Result<String, Failure> {
        const EACH_END: u64 = 256;
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for stored in self.names.iter().map(|name| &self.tensors[name]) {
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
        let aliases = || tree.parameters.iter().flat_map(|parameter| &parameter.names[1..]);
        let used = |name: &String| self.names.iter().chain(aliases()).any(|used| used == name);
        let unused = self.tensors.keys().filter(|name| !used(name) && !is_buffer(name));
        unused.map(String::as_str).collect()
    }
}

fn missing(files: &[PathBuf], parameter: &Parameter) -> Failure {
    let folder = files.first().and_then(|file| file.parent()).unwrap_or("".as_ref());
    bad_input(folder, format!("the weights lack `{}`; {}", parameter.name(), remedy("them")))
}

fn remedy(weights: &str) -> String {
    format!("make [model.config] agree with {weights}, or set model.init = \"random\"")
}

fn check_shape(stored: &Stored, name: &str, parameter: &Parameter) -> Result<(), Failure> {
    let (found, wanted) = (&stored.shape, &parameter.shape);
    if found != wanted {
        let problem = format!("`{name}` is {found:?} where the config asks for {wanted:?}");
        return Err(bad_input(&stored.path, format!("{problem}; {}", remedy("the weights"))));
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

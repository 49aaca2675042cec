//! A DeepSpeed config file, read into the settings that train.toml leaves out.

mod document;
mod leftovers;
mod optimizer;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use self::document::Entry;
use super::keys::{self, MAX_BATCH, MAX_STEPS};
use super::settings::Settings;
use super::{Config, ModuleTable, text, value};
use crate::error::Failure;

/// What can be worked out only once the rest of the config is known.
#[derive(Default)]
pub struct Extras {
    curve: Option<optimizer::Curve>,
    table: Option<ModuleTable>,
}

impl Extras {
    pub fn apply(self, config: &mut Config) {
        config.optimizer.deepspeed_curve = self.curve.map(|curve| curve.settle(config));
        config.profile.table = self.table;
        let last = config.train.steps;
        if let Some(table) = config.profile.table.as_mut().filter(|table| table.step > last) {
            table.step = last;
            config
                .notes
                .push(format!("flops_profiler: the run ends first, so step {last} is shown"));
        }
    }
}

pub fn merge(settings: &mut Settings) -> Result<Extras, Failure> {
    let Some(path) = settings.get::<PathBuf>("deepspeed") else { return Ok(Extras::default()) };
    if !path.is_file() {
        let problem = format!("{} is no file; name a DeepSpeed config", path.display());
        return Err(settings.error("deepspeed", problem));
    }
    let shown = match path.strip_prefix(&settings.base) {
        Ok(inside) => Path::new(&settings.file).with_file_name(inside),
        Err(_) => path.clone(),
    };
    let file = shown.display().to_string();
    let entries = document::parse(&text::read(&path, text::CONFIG_BYTES)?, &file)?;
    let folder = path.parent().unwrap_or(&path).to_owned();
    let mut merger = Merger { settings, entries, read: Vec::new() };
    merger.copy("gradient_clipping", "train.clip")?;
    merger.batch()?;
    merger.precision()?;
    merger.zero()?;
    merger.recompute()?;
    let extras = Extras { curve: merger.optimizer_and_scheduler()?, table: merger.table(&folder)? };
    let notes = leftovers::judge(&merger.entries, &merger.read, &file)?;
    settings.notes.extend(notes);
    Ok(extras)
}

struct Merger<'a> {
    settings: &'a mut Settings,
    /// The entries that have not been read yet.
    entries: Vec<Entry>,
    read: Vec<String>,
}

impl Merger<'_> {
    fn take_or_auto(&mut self, key: &str) -> Option<Entry> {
        self.read.push(key.into());
        let index = self.entries.iter().position(|entry| entry.key == key)?;
        Some(self.entries.remove(index))
    }

    /// `"auto"` leaves the value to train.toml, and so counts as absent.
    fn take(&mut self, key: &str) -> Option<Entry> {
        self.take_or_auto(key).filter(|entry| !entry.is_auto())
    }

    fn flag(&mut self, key: &str) -> Result<Option<(bool, Entry)>, Failure> {
        self.take(key).map(|entry| Ok((entry.parse(value::flag)?, entry))).transpose()
    }

    fn copy(&mut self, theirs: &str, ours: &str) -> Result<(), Failure> {
        self.take(theirs).map_or(Ok(()), |entry| self.offer(&entry, ours, entry.value.clone()))
    }

    /// Sets dstop's key `name` from `entry`, unless train.toml or `--set` has set it.
    fn offer(&mut self, entry: &Entry, name: &str, meant: impl Into<Value>) -> Result<(), Failure> {
        let (key, base) = (keys::find(name).expect("a listed key"), self.settings.base.clone());
        let meant =
            value::normalise(key.kind, &meant.into(), &base).map_err(|it| entry.error(it))?;
        match self.settings.values.get(name) {
            None => self.settings.put(name, &meant, &entry.origin, &base),
            Some(given) if *given == meant || self.is_forced(name) => Ok(()),
            Some(given) => Err(entry.error(format!(
                "means {name} = {meant}, but {} sets {name} = {given}; \
                 make them agree, remove one, or write \"auto\" here",
                self.settings.origin(name)
            ))),
        }
    }

    fn is_forced(&self, name: &str) -> bool {
        self.settings.origin(name).starts_with("--")
    }

    fn batch(&mut self) -> Result<(), Failure> {
        const SIZES: [&str; 2] = ["train.global_batch", "train.micro_batch"];
        let theirs = ["train_batch_size", "train_micro_batch_size_per_gpu"];
        let sizes = theirs.map(|key| self.take_or_auto(key));
        for (entry, name) in sizes.iter().zip(SIZES) {
            if let Some(entry) = entry.as_ref().filter(|entry| !entry.is_auto()) {
                self.offer(entry, name, entry.value.clone())?;
            }
        }
        let [global, micro] = SIZES.map(|name| self.settings.get::<u64>(name));
        let (entry, accumulation) = match (self.take_or_auto("gradient_accumulation_steps"), sizes)
        {
            (Some(entry), _) if !entry.is_auto() => {
                let steps = entry.parse(|given| value::count(given, 1, MAX_BATCH))?;
                (entry, steps)
            }
            (None, [Some(alone), None] | [None, Some(alone)])
                if !alone.is_auto() && global.and(micro).is_none() =>
            {
                (alone, 1)
            }
            _ => return Ok(()),
        };
        let replicas = self.settings.get("parallel.data").unwrap_or(1u64);
        let passes = accumulation * replicas;
        match (global, micro) {
            (Some(global), Some(micro)) => {
                if global == micro.saturating_mul(passes)
                    || SIZES.iter().any(|it| self.is_forced(it))
                {
                    return Ok(());
                }
                let [global_from, micro_from] = SIZES.map(|name| self.settings.origin(name));
                Err(entry.error(format!(
                    "{accumulation} × the micro-batch ({micro}, from {micro_from}) × {replicas} \
                     replicas is not the global batch ({global}, from {global_from}); \
                     change one, or write \"auto\" here"
                )))
            }
            (Some(global), None) if global.is_multiple_of(passes) => {
                self.offer(&entry, SIZES[1], global / passes)
            }
            (Some(global), None) => Err(entry.error(format!(
                "the global batch ({global}, from {}) is not a multiple of accumulation × replicas \
                 ({accumulation} × {replicas}); use {}",
                self.settings.origin(SIZES[0]),
                super::resolve::nearest_multiples(global, passes)
            ))),
            (None, micro) => {
                self.settings.fall_back(SIZES[1], 2)?;
                self.offer(&entry, SIZES[0], micro.unwrap_or(2).saturating_mul(passes))
            }
        }
    }

    fn precision(&mut self) -> Result<(), Failure> {
        let (autocast, dtype) =
            (self.flag("torch_autocast.enabled")?, self.take("torch_autocast.dtype"));
        if let Some((true, entry)) = autocast {
            let Some(dtype) = dtype else {
                return Err(
                    entry.error("means fp16 on a GPU; set torch_autocast.dtype to bfloat16")
                );
            };
            let name = dtype.value.as_str().map(|name| name.trim_start_matches("torch."));
            return self.offer(&dtype, "train.precision", json!(name));
        }
        let spellings = ["bf16.enabled", "bf16", "bfloat16.enabled", "bfloat16"];
        let mut switches = spellings.map(|key| self.flag(key)).into_iter();
        match switches.find_map(Result::transpose).transpose()? {
            Some((on, entry)) => {
                self.offer(&entry, "train.precision", if on { "bf16" } else { "fp32" })
            }
            None => Ok(()),
        }
    }

    fn zero(&mut self) -> Result<(), Failure> {
        if let Some((on, entry)) = self.flag("zero_optimization")? {
            self.offer(&entry, "parallel.zero", u8::from(on))?;
        }
        self.copy("zero_optimization.stage", "parallel.zero")
    }

    fn recompute(&mut self) -> Result<(), Failure> {
        match self.take("pipeline.activation_checkpoint_interval") {
            Some(entry) if entry.parse(value::non_negative)? > 0.0 => {
                self.offer(&entry, "model.recompute", true)
            }
            _ => Ok(()),
        }
    }

    fn table(&mut self, folder: &Path) -> Result<Option<ModuleTable>, Failure> {
        let [step, depth, file] = ["profile_step", "module_depth", "output_file"]
            .map(|key| self.take(&format!("flops_profiler.{key}")));
        if !matches!(self.flag("flops_profiler.enabled")?, Some((true, _))) {
            self.entries.retain(|entry| !entry.key.starts_with("flops_profiler."));
            return Ok(None);
        }
        let count = |entry: Entry, most| entry.parse(|given| value::count(given, 0, most));
        let depth = depth.filter(|entry| value::number(&entry.value) != Ok(-1.0));
        let path = |given: &Value| Ok(value::path(value::text(given)?, folder));
        Ok(Some(ModuleTable {
            // DeepSpeed counts its steps from 0.
            step: 1 + step.map_or(Ok(1), |entry| count(entry, MAX_STEPS))?,
            depth: depth.map(|entry| count(entry, 1000)).transpose()?.map(|depth| depth as u32),
            file: file
                .filter(|entry| entry.value != "")
                .map(|entry| entry.parse(path))
                .transpose()?,
        }))
    }
}

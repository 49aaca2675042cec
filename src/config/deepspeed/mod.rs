//! A DeepSpeed config file, read into the settings that train.toml leaves out.

mod document;
mod leftovers;
mod optimizer;

use std::path::{Path, PathBuf};

use serde_json::Value;

use self::document::Entry;
use super::keys::{self, MAX_BATCH, MAX_STEPS};
use super::settings::Settings;
use super::{Config, DeepSpeedCurve, LrSchedule, ModuleTable, text, value};
use crate::error::Failure;

/// What can be worked out only once the rest of the config is known.
#[derive(Default)]
pub struct Extras {
    /// A cosine's rates are still shares of the peak, and `steps` is 0 if the file states none.
    curve: Option<DeepSpeedCurve>,
    table: Option<ModuleTable>,
}

impl Extras {
    pub fn apply(self, config: &mut Config) {
        let (optimizer, last) = (&mut config.optimizer, config.train.steps);
        (optimizer.deepspeed_curve, config.profile.table) = (self.curve, self.table);
        if let Some(curve) = &mut optimizer.deepspeed_curve {
            let unit = if optimizer.schedule == LrSchedule::Cosine { optimizer.lr } else { 1.0 };
            (curve.start_lr, curve.end_lr) = (curve.start_lr * unit, curve.end_lr * unit);
            curve.steps = if curve.steps == 0 { last } else { curve.steps };
        }
        if let Some(table) = config.profile.table.as_mut().filter(|table| table.step > last) {
            table.step = last;
            let note = format!("flops_profiler: the run ends first, so step {last} is shown");
            config.notes.push(note);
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

    fn parsed<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&Value) -> Result<T, String>,
    ) -> Result<Option<T>, Failure> {
        self.take(key).map(|entry| entry.parse(parse)).transpose()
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
        let stated = self.take_or_auto("gradient_accumulation_steps");
        let is_alone = |entry: &Entry| !entry.is_auto() && global.and(micro).is_none();
        let (accumulation, entry) = match (stated, sizes) {
            (Some(entry), _) if !entry.is_auto() => {
                (entry.parse(|given| value::count(given, 1, MAX_BATCH))?, entry)
            }
            (None, [Some(size), None] | [None, Some(size)]) if is_alone(&size) => (1, size),
            _ => return Ok(()),
        };
        let replicas = self.settings.get("parallel.data").unwrap_or(1u64);
        let passes = accumulation * replicas;
        match (global, micro) {
            (Some(global), Some(micro)) if global == micro.saturating_mul(passes) => Ok(()),
            (Some(_), Some(_)) if SIZES.iter().any(|name| self.is_forced(name)) => Ok(()),
            (Some(global), Some(micro)) => {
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
                value::nearest_multiples(global, passes)
            ))),
            (None, micro) => {
                self.settings.fall_back(SIZES[1], 2)?;
                self.offer(&entry, SIZES[0], micro.unwrap_or(2).saturating_mul(passes))
            }
        }
    }

    fn precision(&mut self) -> Result<(), Failure> {
        let dtype = self.take("torch_autocast.dtype");
        if let Some((true, entry)) = self.flag("torch_autocast.enabled")? {
            let problem = "means fp16 on a GPU; set torch_autocast.dtype to bfloat16";
            let dtype = dtype.ok_or_else(|| entry.error(problem))?;
            let name =
                dtype.value.as_str().unwrap_or_default().to_lowercase().replace("torch.", "");
            let name = name.replace("bfloat16", "bf16").replace("float32", "fp32");
            return self.offer(&dtype, "train.precision", name);
        }
        let spellings = ["bf16.enabled", "bf16", "bfloat16.enabled", "bfloat16"];
        let mut switches = spellings.map(|key| self.flag(key)).into_iter();
        let Some((on, entry)) = switches.find_map(Result::transpose).transpose()? else {
            return Ok(());
        };
        self.offer(&entry, "train.precision", if on { "bf16" } else { "fp32" })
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
        if self.parsed("flops_profiler.enabled", value::flag)? != Some(true) {
            self.entries.retain(|entry| !entry.key.starts_with("flops_profiler."));
            return Ok(None);
        }
        let count = |entry: Entry, most| entry.parse(|given| value::count(given, 0, most));
        let depth = depth.filter(|entry| value::number(&entry.value) != Ok(-1.0));
        let path = |entry: Entry| entry.parse(|given| Ok(value::path(value::text(given)?, folder)));
        Ok(Some(ModuleTable {
            // DeepSpeed counts its steps from 0.
            step: 1 + step.map_or(Ok(1), |entry| count(entry, MAX_STEPS))?,
            depth: depth.map(|entry| count(entry, 1000)).transpose()?.map(|depth| depth as u32),
            file: file.filter(|entry| entry.value != "").map(path).transpose()?,
        }))
    }
}

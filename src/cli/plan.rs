//! `dstop plan`: an estimate as text or as JSON.

use serde::Serialize;
use serde_json::{Value, json};

use super::flags::PlanArgs;
use super::output::{print, table};
use crate::config::{self, Config, Workload};
use crate::engine::data::{self, ChatSizes, Corpus, Outline};
use crate::engine::estimate::{Bytes, Estimate, Flops, MemoryBudget, StageEstimate};
use crate::error::Failure;
use crate::text::printable;
use crate::units::{bytes, count, flop, percent};

struct Report {
    config: Config,
    name: String,
    gpu: bool,
    /// One chat, as stretches of text that are labels or are not, and the sizes of all.
    chats: Option<(Vec<(String, bool)>, ChatSizes)>,
    budget: Option<MemoryBudget>,
    own: Estimate,
    layouts: Vec<Estimate>,
}

pub fn run(args: &PlanArgs) -> Result<(), Failure> {
    let mut config = config::load(Some(&args.config), &args.set, Workload::Configured)?;
    let ((model, corpus), (gpu, here)) = (data::preview(&mut config)?, MemoryBudget::here(&config));
    let outline = Outline { spec: &model.spec, chats: corpus.as_ref().and_then(Corpus::chats) };
    let own = Estimate::of(outline, &config, gpu)?;
    let layouts = Estimate::of_all_layouts(outline, &config, gpu)?;
    let chats = corpus.as_ref().map(Corpus::example).transpose()?.zip(outline.chats.copied());
    let budget = args.memory.map(MemoryBudget::Given).or(here);
    let report = Report { config, name: model.name, gpu, chats, budget, own, layouts };
    print(&if args.json { report.json()? } else { report.text() })
}

impl Report {
    fn device(&self) -> &'static str {
        if self.gpu { "cuda" } else { "cpu" }
    }

    fn fits(&self, estimate: &Estimate) -> Option<bool> {
        self.budget.map(|budget| budget.fits(estimate))
    }

    /// The settings come first, so that the answer is what stays on the screen.
    fn text(&self) -> String {
        let settings = table(["SETTING", "VALUE", "FROM"], self.settings());
        let notes = self.config.notes.iter().map(|note| format!("note: {}\n", printable(note)));
        let mut parts = vec![settings + &notes.collect::<String>()];
        parts.extend(self.example().into_iter().chain([self.summary(), self.stages()]));
        if self.layouts.len() > 1 {
            parts.push(self.comparison());
        }
        parts.push(self.verdict());
        parts.join("\n")
    }

    fn settings(&self) -> Vec<[String; 3]> {
        let here = config::current_dir().map(|here| format!("\"{}/", here.display()));
        let mut rows = self.config.listing();
        for [_, value, _] in &mut rows {
            if let Some(relative) = here.as_ref().ok().and_then(|here| value.strip_prefix(here)) {
                *value = format!("\"{relative}");
            }
        }
        rows
    }

    fn example(&self) -> Option<String> {
        let (stretches, sizes) = self.chats.as_ref()?;
        let marked = |(text, is_label): &(String, bool)| {
            if *is_label { format!("⟦{text}⟧") } else { text.clone() }
        };
        let text: String = stretches.iter().map(marked).collect();
        let lines: String = text.lines().map(|line| format!("  {}\n", printable(line))).collect();
        let sizes = sizes.describe(self.config.seq_len());
        Some(format!(
            "{sizes}\nThe first chat as the model sees it, with its labels in ⟦ ⟧:\n{lines}"
        ))
    }

    fn summary(&self) -> String {
        let (own, train) = (&self.own, &self.config.train);
        let (precision, seq_len) = (train.precision, self.config.seq_len());
        let trained = match own.trainable < own.params {
            true => format!(" ({} trained)", count(own.trainable)),
            false => String::new(),
        };
        let Flops { forward, backward, recompute } = own.flops;
        let passes = [(forward, "forward"), (backward, "backward"), (recompute, "recomputed")];
        let passes = passes.iter().filter(|pass| pass.0 > 0);
        let passes: Vec<_> =
            passes.map(|(flops, pass)| format!("{} {pass}", flop(*flops as f64))).collect();
        let samples = match &self.chats {
            Some((_, it)) => format!("chats of {} tokens on average", it.tokens / it.chats),
            None => format!("samples of {seq_len} tokens"),
        };
        let in_run =
            |steps| format!("; {} in the run", flop(own.flops.total() as f64 * steps as f64));
        let mut text = format!(
            "{} · {} parameters{trained} · {} {precision} · {}\n\
             A step   {} {samples}, {} × {} on each replica\n\
             Work     {}{}\n",
            printable(&self.name),
            count(own.params),
            self.device(),
            own.layout(),
            train.global_batch,
            own.micro_batches,
            own.micro_batch,
            passes.join(", "),
            self.config.known_steps().map(in_run).unwrap_or_default(),
        );
        if own.stages.len() > 1 {
            let (bubble, ideal) = (percent(own.bubble), percent(own.ideal_bubble));
            text +=
                &format!("Bubble   about {bubble} of a step; {ideal} if the stages were even\n");
        }
        text
    }

    fn stages(&self) -> String {
        let replicas = self.own.parallel.data;
        let row = |(first, stage): (u32, &StageEstimate)| {
            let ranks = match replicas {
                1 => first.to_string(),
                _ => format!("{first}-{}", first + replicas - 1),
            };
            let short =
                stage.layers.each_ref().map(|it| it.split_once('.').map_or(&**it, |it| it.1));
            let layers = if short[0] == short[1] { short[0].into() } else { short.join("…") };
            let Bytes { params, grads, optimizer, activations, peak } = stage.bytes;
            let [params, grads, state, activations, peak, traffic] =
                [params, grads, optimizer, activations, peak, stage.traffic].map(bytes);
            [ranks, layers, params, grads, state, activations, peak, traffic]
        };
        let rows = (0..).step_by(replicas as usize).zip(&self.own.stages).map(row).collect();
        let headings =
            ["RANKS", "LAYERS", ">PARAMS", ">GRADS", ">OPTIM", ">ACTIV", ">PEAK", ">TRAFFIC"];
        format!("Estimates for each rank, with its traffic in a step:\n{}", table(headings, rows))
    }

    fn comparison(&self) -> String {
        let row = |estimate: &Estimate| {
            let mark = if estimate.layout() == self.own.layout() { "▸" } else { "" };
            let (parallel, held) = (&estimate.parallel, estimate.fullest().bytes);
            let traffic = estimate.stages.iter().map(|stage| stage.traffic).max().unwrap_or(0);
            let [params, state, activations, peak, traffic] =
                [held.params, held.optimizer, held.activations, held.peak, traffic].map(bytes);
            let grid = format!("{mark:1} {}×{}", parallel.pipeline, parallel.data);
            let zero = estimate.sharding().replace("by ", "");
            let fits = self.fits(estimate).map_or("?", |fits| if fits { "yes" } else { "no" });
            let bubble = percent(estimate.bubble);
            [grid, zero, params, state, activations, peak, traffic, bubble, fits.into()]
        };
        let headings = [
            "  GRID", "ZeRO", ">PARAMS", ">OPTIM", ">ACTIV", ">PEAK", ">TRAFFIC", ">BUBBLE", "FITS",
        ];
        let mut text = format!(
            "Layouts of {} ranks (stages × replicas), each by its fullest rank:\n{}",
            self.config.ranks(),
            table(headings, self.layouts.iter().map(row).collect())
        );
        let smaller = self.layouts.iter().filter(|it| it.micro_batch < self.own.micro_batch);
        let mut smaller: Vec<_> = smaller.map(|it| (it.parallel.data, it.micro_batch)).collect();
        smaller.dedup();
        for (replicas, size) in smaller {
            text += &format!(
                "With {replicas} replicas the micro-batch is {size}, to divide the batch.\n"
            );
        }
        text
    }

    fn verdict(&self) -> String {
        let Some(budget) = self.budget else {
            return "This machine has no GPU; to see what fits one, give --memory 80GiB.\n".into();
        };
        let (needed, fits) =
            (budget.needed(&self.own, 0..self.config.ranks()), budget.fits(&self.own));
        let verb = if fits { "fits" } else { "does not fit" };
        let (room, needed) = (budget.describe(), bytes(needed));
        let mut text = format!("This layout {verb} in {room}: it needs about {needed}.\n");
        if !self.config.model.recompute && !self.layouts.iter().any(|other| budget.fits(other)) {
            text += "To hold fewer activations, try --set model.recompute=true.\n";
        }
        if !fits && !matches!(budget, MemoryBudget::Given(_)) {
            text +=
                "To plan for other machines, give the memory of a rank, as in --memory 80GiB.\n";
        }
        text
    }

    fn json(&self) -> Result<String, Failure> {
        /// The JSON output. It is no `Value`, which cannot hold FLOPs that pass 64 bits.
        #[derive(Serialize)]
        struct Document {
            schema: &'static str,
            flops: Flops,
            #[serde(flatten)]
            rest: Value,
        }
        let (own, replicas) = (&self.own, self.own.parallel.data);
        let rank = |rank: u32| {
            let StageEstimate { layers, bytes, traffic } = &own.stages[(rank / replicas) as usize];
            json!({
                "rank": rank, "stage": rank / replicas, "replica": rank % replicas,
                "layers": layers, "bytes": bytes, "traffic": traffic,
            })
        };
        let layout = |other: &Estimate| {
            json!({
                "parallel": other.parallel, "micro_batch": other.micro_batch,
                "bubble": other.bubble, "fits": self.fits(other), "stages": other.stages,
            })
        };
        let rest = json!({
            "model": self.name,
            "device": self.device(),
            "params": own.params,
            "trainable": own.trainable,
            "bubble": own.bubble,
            "ideal_bubble": own.ideal_bubble,
            "memory": self.budget.map(MemoryBudget::bytes),
            "fits": self.fits(own),
            "ranks": (0..self.config.ranks()).map(rank).collect::<Value>(),
            "layouts": self.layouts.iter().map(layout).collect::<Value>(),
            "sample": self.chats.as_ref().map(|(stretches, _)| {
                Value::from_iter(stretches.iter().map(|(text, label)| json!({"text": text, "label": label})))
            }),
            "config": self.config.resolved(),
            "origins": self.config.origins,
            "notes": self.config.notes,
        });
        let document = Document { schema: "dstop.plan/1", flops: own.flops, rest };
        Ok(serde_json::to_string_pretty(&document).map_err(anyhow::Error::from)? + "\n")
    }
}

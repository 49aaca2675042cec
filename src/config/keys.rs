//! Every key of train.toml. Validation, the JSON Schema and the manual all come from this table.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Flag,
    /// A whole number within these bounds.
    Count(u64, u64),
    /// A finite number, 0 or more.
    Number,
    /// At least 0 and below 1.
    Fraction,
    Betas,
    /// One of these words, in upper or lower case.
    Choice(&'static [&'static str]),
    Text,
    Path,
    Source,
    Tokenizer,
    List,
    Hooks,
    Table,
}

#[derive(Clone, Copy, Debug)]
pub enum Fallback {
    /// A TOML value.
    Is(&'static str),
    /// The default depends on other keys, as this text explains.
    Depends(&'static str),
}

#[derive(Debug)]
pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub fallback: Fallback,
    pub meaning: &'static str,
}

use Fallback::{Depends, Is};
use Kind::*;

const fn key(name: &'static str, kind: Kind, fallback: Fallback, meaning: &'static str) -> Key {
    Key { name, kind, fallback, meaning }
}

pub const MAX_STEPS: u64 = 1_000_000_000_000;
pub const MAX_BATCH: u64 = 1 << 24;

#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    key("deepspeed", Path, Depends("none"), "A DeepSpeed config that fills in what this file leaves out."),

    key("model.source", Source, Depends("none"), "A hub id, or a folder with config.json and safetensors."),
    key("model.init", Choice(&["pretrained", "random"]), Depends("pretrained if there is a source"), "Where the first weights come from."),
    key("model.freeze", List, Is("[]"), "Patterns of parameters that are not trained."),
    key("model.recompute", Flag, Is("false"), "Activation checkpointing, per block."),
    key("model.config", Table, Depends("none"), "Overrides config.json. Without a source it is the whole config, and needs model_type."),

    key("lora.rank", Count(1, 4096), Depends("16"), "The inner width of each adapter. A [lora] table trains adapters, and nothing else."),
    key("lora.alpha", Number, Depends("twice the rank"), "An adapter's output is multiplied by alpha ÷ rank."),
    key("lora.targets", List, Depends("every linear layer of the blocks"), "Patterns of the linear layers that get an adapter."),
    key("lora.dropout", Fraction, Depends("0, or that of lora.source"), "Dropout on an adapter's input."),
    key("lora.source", Source, Depends("none"), "A PEFT adapter to start from, as a folder or a hub id. It gives the rank, alpha and targets."),

    key("data.path", Path, Depends("required"), "A file, a folder or a glob."),
    key("data.tokenizer", Tokenizer, Depends("model if there is a source, else bytes"), "\"model\", \"bytes\", or the path of a tokenizer.json."),
    key("data.seq_len", Count(1, 1 << 24), Depends("128, or 2048 for chats; a local model's positions if fewer"), "Tokens per sample. A longer chat is cut."),
    key("data.shuffle", Flag, Is("true"), "Whether each epoch takes the samples in a new order, set by train.seed."),
    key("data.field", Text, Is("\"text\""), "The field or column that holds the text of a record, or its messages."),
    key("data.format", Choice(&["auto", "text", "chat"]), Is("\"auto\""), "With auto, records are chats if they have the fields of one and no text."),
    key("data.chat_template", Path, Depends("the tokenizer's"), "A file with the Jinja template that renders chats."),
    key("data.dtype", Choice(&["auto", "uint8", "uint16", "uint32", "int32", "int64"]), Is("\"auto\""), "The token type of .bin files; auto is uint16 if the vocabulary fits it, else uint32."),

    key("validation.path", Path, Depends("the validation split of the folder data.path"), "Held-out data. A [validation] table turns validation on."),
    key("validation.every", Count(1, MAX_STEPS), Is("100"), "Steps between validations. The last step has one too."),

    key("train.steps", Count(1, MAX_STEPS), Is("1000"), "Steps to train."),
    key("train.epochs", Number, Depends("none"), "Passes over the data, instead of steps."),
    key("train.global_batch", Count(1, MAX_BATCH), Depends("16, rounded up to divide evenly"), "Samples per update, over all replicas."),
    key("train.micro_batch", Count(1, MAX_BATCH), Depends("2 if that divides evenly, else 1"), "Samples per forward pass."),
    key("train.clip", Number, Is("1.0"), "The largest global L2 norm of the gradients; 0 is off."),
    key("train.seed", Count(0, i64::MAX as u64), Is("0"), "Seeds random weights, dropout and shuffling."),
    key("train.device", Choice(&["auto", "cpu", "cuda"]), Is("\"auto\""), "With auto, the CPU is used only where there is no GPU to see."),
    key("train.precision", Choice(&["fp32", "bf16"]), Is("\"fp32\""), "bf16 keeps fp32 master weights."),
    key("train.threads", Count(1, 4096), Depends("the cores, divided among the ranks"), "CPU threads per rank."),
    key("train.save", Flag, Is("true"), "False turns off every checkpoint that is not asked for by hand, for runs that only profile."),
    key("train.save_minutes", Number, Is("30"), "A checkpoint is saved when the last is this many minutes old; 0 is never."),

    key("optimizer.type", Choice(&["adamw", "adam", "sgd"]), Is("\"adamw\""), "As in PyTorch."),
    key("optimizer.lr", Number, Is("3e-4"), "The peak learning rate."),
    key("optimizer.betas", Betas, Is("[0.9, 0.999]"), "The decay rates of Adam's moments."),
    key("optimizer.eps", Number, Is("1e-8"), "Added to Adam's denominator."),
    key("optimizer.momentum", Fraction, Is("0.0"), "SGD's momentum."),
    key("optimizer.weight_decay", Number, Is("0.0"), "Decoupled under adamw; added to the gradient under adam and sgd."),
    key("optimizer.no_decay", List, Is("[]"), "Patterns of parameters without weight decay."),
    key("optimizer.schedule", Choice(&["constant", "linear", "cosine"]), Is("\"constant\""), "After the warm-up, linear and cosine fall to 0 at train.steps."),
    key("optimizer.warmup_steps", Count(0, MAX_STEPS), Is("0"), "Updates over which the rate rises linearly from 0."),

    key("parallel.data", Count(1, 1 << 16), Is("1"), "Replicas."),
    key("parallel.pipeline", Count(1, 1 << 12), Is("1"), "Stages. There are data × pipeline ranks."),
    key("parallel.zero", Count(0, 3), Is("0"), "What the replicas shard: 1 optimizer state, 2 also gradients, 3 also weights."),
    key("parallel.schedule", Choice(&["1f1b", "gpipe"]), Is("\"1f1b\""), "The order of a pipeline's forward and backward passes."),
    key("parallel.reshard", Choice(&["layer", "step"]), Depends("step under a pipeline, else layer"), "When ZeRO-3 frees gathered weights."),
    key("parallel.split", List, Is("[]"), "The first layer of each stage after the first; empty balances the stages by cost."),

    key("profile.hooks", Hooks, Is("[\"flops:**\", \"time:**\"]"), "Hooks at the start, each KIND:PATTERN. Kinds: flops, time, memory, numerics, kernels."),

    key("checkpoint.dir", Path, Is("\"checkpoints\""), "Where checkpoints go. Without a [checkpoint] table they go in the run's folder."),
    key("checkpoint.every", Count(0, MAX_STEPS), Is("100"), "Steps between checkpoints; 0 saves by no count of steps."),
    key("checkpoint.keep", Count(1, 1_000_000), Is("3"), "How many of the latest are kept, besides those that were asked for by hand, and the best."),

    key("export.dtype", Choice(&["source", "fp32", "bf16", "fp16"]), Is("\"source\""), "The type of exported weights; source is that of the pretrained ones, or else fp32."),
];

/// The names that other trainers use for dstop's keys.
const FOREIGN_NAMES: &[(&str, &str)] = &[
    ("learning_rate", "optimizer.lr"),
    ("lr_scheduler_type", "optimizer.schedule"),
    ("batch_size", "train.global_batch"),
    ("gradient_accumulation_steps", "train.global_batch"),
    ("per_device_train_batch_size", "train.micro_batch"),
    ("max_steps", "train.steps"),
    ("num_train_epochs", "train.epochs"),
    ("r", "lora.rank"),
    ("lora_alpha", "lora.alpha"),
    ("lora_dropout", "lora.dropout"),
    ("target_modules", "lora.targets"),
    ("eval_steps", "validation.every"),
    ("max_grad_norm", "train.clip"),
    ("gradient_clipping", "train.clip"),
    ("bf16", "train.precision"),
    ("block_size", "data.seq_len"),
    ("max_length", "data.seq_len"),
    ("name", "model.source"),
    ("gradient_checkpointing", "model.recompute"),
    ("replicas", "parallel.data"),
    ("stages", "parallel.pipeline"),
    ("save_steps", "checkpoint.every"),
];

impl Key {
    /// The table, which is empty at the top level, and the name within it.
    pub fn parts(&self) -> (&'static str, &'static str) {
        self.name.split_once('.').unwrap_or(("", self.name))
    }
}

pub fn find(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

pub fn tables() -> Vec<&'static str> {
    let mut tables: Vec<_> = KEYS.iter().map(|key| key.parts().0).collect();
    tables.retain(|table| !table.is_empty());
    tables.dedup();
    tables
}

/// The candidate of which `word` is a likely misspelling.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.chars().take(100).collect::<String>().to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, candidate)| *distance <= (candidate.len() / 3).max(1))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// What to tell someone who wrote an unknown key.
pub fn advice(name: &str) -> String {
    let (table, leaf) = name.rsplit_once('.').unwrap_or(("", name));
    let siblings: Vec<_> = if table.is_empty() {
        tables().into_iter().chain(["deepspeed"]).collect()
    } else {
        KEYS.iter().map(Key::parts).filter(|(of, _)| *of == table).map(|(_, leaf)| leaf).collect()
    };
    let elsewhere = || {
        let moved = KEYS.iter().find(|key| key.parts().1 == leaf).map(|key| key.name);
        moved.or(FOREIGN_NAMES.iter().find(|(foreign, _)| *foreign == leaf).map(|(_, ours)| *ours))
    };
    let guess = match nearest(leaf, siblings.iter().copied()) {
        Some(near) if table.is_empty() => Some(near.to_owned()),
        Some(near) => Some(format!("{table}.{near}")),
        None => elsewhere().or(nearest(name, KEYS.iter().map(|key| key.name))).map(str::to_owned),
    };
    match guess {
        Some(guess) => format!("did you mean `{guess}`?"),
        None if siblings.is_empty() => format!("the tables are {}", tables().join(", ")),
        None => format!("the keys here are {}", siblings.join(", ")),
    }
}

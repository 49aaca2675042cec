//! Gets a run's model and data ready, and settles the settings that depend on them.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::corpus::{
    self, ChatFields, ChatSizes, Corpus, HeadStart, Preparation, Purpose, Selection,
};
use super::model::ModelSource;
use super::tokenizer::{Choice, Tokenizer};
use super::{ModelFiles, ModelSpec, OnEvent};
use crate::config::{Config, Data, DataFormat, Init};
use crate::error::Failure;

/// The default of `data.seq_len` for chats. Only a chat that is this long costs this much.
const CHAT_TOKENS: i64 = 2048;

/// The model's files and the corpus, prepared once by the supervisor and handed to every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub model: ModelFiles,
    pub corpus: Corpus,
    pub validation: Option<Corpus>,
}

/// What an estimate needs to know of the inputs.
#[derive(Clone, Copy)]
pub struct Outline<'a> {
    pub spec: &'a ModelSpec,
    pub chats: Option<&'a ChatSizes>,
}

/// Downloads what is missing and checks it. Tokenising may go on in the background afterwards.
/// `check` may refuse the run, before any weight is downloaded.
pub fn prepare(
    config: &mut Config,
    on_event: OnEvent,
    check: impl Fn(&Config, Outline) -> Result<(), Failure>,
) -> Result<Inputs, Failure> {
    let given = config.clone();
    let source = ModelSource::new(&given, on_event.clone())?;
    let mut model = source.describe()?;
    // Select the files first, so that a mistake in a path is reported before a long download.
    let training = Files::select(&given, Purpose::Training, &on_event)?;
    let held_out =
        given.validation.as_ref().map(|_| Files::select(&given, Purpose::Validation, &on_event));
    let held_out = held_out.transpose()?;
    held_out.iter().try_for_each(|held_out| held_out.check_apart_from(&training, &given))?;
    training.settle(config, &model.spec);
    let is_text = training.chats.is_none();
    if is_text {
        check(config, Outline { spec: &model.spec, chats: None })?;
    }
    let choice = Choice::new(config, &training.data, &source, &model);
    // With token files, "bytes" is only the default and did not make them, so it is not exported.
    match choice.as_ref() {
        Ok(choice) if !(training.selection.holds_tokens() && choice.tokenizer.is_bytes()) => {
            choice.equip(&mut model, &source)?
        }
        // Defer only a usage error (code 2) about the model's own tokenizer; token files need none.
        Err(failure) if training.data.tokenizer != "model" || failure.code != 2 => {
            return Err(failure.clone());
        }
        _ => {}
    }
    let tokenizer = choice.map(|choice| choice.tokenizer);
    let read = |files: Files| files.read(config, &model.spec, tokenizer.clone(), &on_event);
    let (corpus, validation) = (read(training)?, held_out.map(read).transpose()?);
    corpus.samples.into_iter().for_each(|samples| config.settle_steps(samples));
    if !is_text {
        check(config, Outline { spec: &model.spec, chats: corpus.chats() })?;
    }
    if config.model.init == Init::Pretrained {
        model.weights = source.weights()?;
    }
    Ok(Inputs { model, corpus, validation })
}

/// What a plan needs: the architecture and, if the data is at hand and holds chats, those.
pub fn preview(config: &mut Config) -> Result<(ModelFiles, Option<Corpus>), Failure> {
    let (given, on_event): (_, OnEvent) = (config.clone(), Arc::new(drop));
    let source = ModelSource::new(&given, on_event.clone())?;
    let model = source.describe()?;
    let files = Files::select(&given, Purpose::Training, &on_event);
    let Some(files) = files.ok().filter(|files| files.chats.is_some()) else {
        return Ok((model, None));
    };
    files.settle(config, &model.spec);
    let tokenizer = Choice::new(config, &files.data, &source, &model)?.tokenizer;
    let corpus = files.read(config, &model.spec, Ok(tokenizer), &on_event)?;
    corpus.samples.into_iter().for_each(|samples| config.settle_steps(samples));
    Ok((model, Some(corpus)))
}

/// The files of one corpus.
struct Files {
    purpose: Purpose,
    data: Data,
    selection: Selection,
    chats: Option<ChatFields>,
}

impl Files {
    fn select(config: &Config, purpose: Purpose, on_event: &OnEvent) -> Result<Self, Failure> {
        let mut data =
            config.data.clone().ok_or_else(|| config.error("data.path", "is missing"))?;
        if let Some(table) = config.validation.as_ref().filter(|_| purpose == Purpose::Validation) {
            (data.path, data.shuffle) = (table.path.clone().unwrap_or(data.path), false);
        }
        let selection = corpus::select(config, &data, purpose, on_event)?;
        let chats =
            ChatFields::detect(&selection.files[0], &data, |line| purpose.log(on_event, line))?;
        Ok(Self { purpose, data, selection, chats })
    }

    fn check_apart_from(&self, training: &Self, config: &Config) -> Result<(), Failure> {
        let paths = |of: &Self| -> BTreeSet<_> {
            of.selection.files.iter().flat_map(|file| file.path.canonicalize()).collect()
        };
        let Some(shared) = paths(self).intersection(&paths(training)).next().cloned() else {
            return Ok(());
        };
        let remedy = "name other files, or make data.path leave it out";
        Err(config
            .error("validation.path", format!("{} is trained on too; {remedy}", shared.display())))
    }

    fn settle(&self, config: &mut Config, spec: &ModelSpec) {
        let has_length = !config.is_default("data.seq_len");
        if let Some(data) = config.data.as_mut().filter(|_| self.chats.is_some()) {
            data.format = DataFormat::Chat;
            data.seq_len =
                if has_length { data.seq_len } else { CHAT_TOKENS.min(spec.positions) as u32 };
        }
    }

    fn read(
        self,
        config: &Config,
        spec: &ModelSpec,
        tokenizer: Result<Tokenizer, Failure>,
        on_event: &OnEvent,
    ) -> Result<Corpus, Failure> {
        let (data, head_start) =
            (&Data { seq_len: config.seq_len(), ..self.data }, HeadStart::of(&tokenizer));
        let (purpose, vocab) = (self.purpose, spec.vocab as u64);
        let preparation = Preparation { config, data, purpose, vocab, head_start, on_event };
        preparation.corpus(self.selection, self.chats, tokenizer)
    }
}
